//! Runs libFuzzer on [`corelane_fuzz::attach`].

#![no_main]

corelane_fuzz::target!(attach);
