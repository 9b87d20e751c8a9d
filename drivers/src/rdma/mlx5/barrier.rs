//! Orders the CPU's memory accesses against a NIC's. Each is also a compiler barrier.

macro_rules! barrier {
    ($(#[$doc:meta])* $name:ident, x86_64: $x86:literal, aarch64: $arm:literal) => {
        $(#[$doc])*
        #[inline(always)]
        pub fn $name() {
            #[cfg(target_arch = "x86_64")]
            // SAFETY: a fence changes no register and no memory.
            unsafe { std::arch::asm!($x86, options(nostack, preserves_flags)) };
            #[cfg(target_arch = "aarch64")]
            // SAFETY: as above.
            unsafe { std::arch::asm!($arm, options(nostack, preserves_flags)) };
        }
    };
}

/// Whether this architecture's barriers are known. Elsewhere only `rc_verbs` is offered.
pub const KNOWN: bool = cfg!(any(target_arch = "x86_64", target_arch = "aarch64"));

barrier! {
    /// The NIC sees earlier stores to memory before later ones.
    stores_to_memory, x86_64: "", aarch64: "dmb oshst"
}

barrier! {
    /// Earlier stores, write-combining ones too, leave the CPU before later ones.
    stores_to_device, x86_64: "sfence", aarch64: "dsb st"
}

barrier! {
    /// Later loads see all that the NIC wrote before the value just loaded.
    loads_from_device, x86_64: "lfence", aarch64: "dmb oshld"
}

barrier! {
    /// Earlier loads finish before the NIC sees a later store.
    loads_before_stores, x86_64: "", aarch64: "dmb oshld"
}
