//! Runs libFuzzer on [`corelane_fuzz::descriptors`].

#![no_main]

corelane_fuzz::target!(descriptors);
