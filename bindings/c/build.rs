//! Names the shared library as `install` does. The number changes only if the ABI ever breaks.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libcorelane.so.0");
    // The library's threads and fork handler must outlive a plugin that loads and unloads it.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
}
