//! Runs libFuzzer on [`corelane_fuzz::keys`].

#![no_main]

corelane_fuzz::target!(keys);
