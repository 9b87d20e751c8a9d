//! Runs libFuzzer on [`corelane_fuzz::handshake`].

#![no_main]

corelane_fuzz::target!(handshake);
