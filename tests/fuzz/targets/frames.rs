//! Runs libFuzzer on [`corelane_fuzz::frames`].

#![no_main]

corelane_fuzz::target!(frames);
