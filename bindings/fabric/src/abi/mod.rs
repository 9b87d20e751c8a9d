//! The part of libfabric's binary interface that the provider uses, as of version 1.17.
//!
//! Later versions only add to the ends of these structures, and libfabric or the application
//! allocates all of them but the handles and their tables. So building needs no headers, and one
//! library serves every libfabric. A test checks each number and offset against the headers.

/// Declares constants, which the test looks up with `FI_` before their names.
macro_rules! constants {
    ($($kind:ty { $($name:ident = $value:expr),* $(,)? })*) => {
        $($(pub const $name: $kind = $value;)*)*

        #[cfg(test)]
        pub fn claims() -> Vec<String> {
            vec![$($(format!("FI_{} == {}ULL", stringify!($name), $name)),*),*]
        }
    };
}

/// Declares structures, each with its name in C.
macro_rules! structures {
    ($($name:ident = $c_name:ident { $($field:ident: $kind:ty),* $(,)? })*) => {
        $(
            #[repr(C)]
            #[derive(Clone, Copy)]
            pub struct $name { $(pub $field: $kind),* }
        )*

        #[cfg(test)]
        pub fn claims() -> Vec<String> {
            vec![$($(format!(
                "offsetof(struct {0}, {1}) == {2} && sizeof(((struct {0} *)0)->{1}) == {3}",
                stringify!($c_name),
                stringify!($field).trim_start_matches("r#"),
                std::mem::offset_of!($name, $field),
                size_of::<$kind>(),
            )),*),*]
        }
    };
}

/// Declares tables of functions, each with a `NONE` in which no function is supported.
macro_rules! tables {
    ($($name:ident = $c_name:ident { $($call:ident)* })*) => {
        structures! { $($name = $c_name { size: usize, $($call: Call),* })* }

        $(impl $name {
            pub const NONE: Self = Self { size: size_of::<Self>(), $($call: Call::UNSUPPORTED),* };
        })*
    };
}

/// A table with these functions, and no others.
macro_rules! table {
    ($name:ident { $($call:ident: $function:expr),* $(,)? }) => {{
        #[allow(clippy::needless_update)]
        const TABLE: &$crate::abi::$name = &$crate::abi::$name {
            $($call: $crate::abi::Call($function as *const ()),)*
            ..$crate::abi::$name::NONE
        };
        TABLE
    }};
}
pub(crate) use table;

pub mod fi;
mod structures;
mod tables;

pub use structures::*;
pub use tables::*;

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::process::{Command, Stdio};

    #[test]
    fn every_declaration_agrees_with_the_installed_headers() {
        if !std::path::Path::new("/usr/include/rdma/providers/fi_prov.h").exists() {
            return eprintln!("skipped: libfabric-dev is not installed");
        }
        let headers = "fabric fi_atomic fi_cm fi_errno fi_rma fi_tagged providers/fi_prov";
        let include = |name| format!("#include <rdma/{name}.h>\n");
        let claims = [
            super::fi::claims,
            super::structures::claims,
            super::tables::claims,
        ];
        let assert = |claim| format!("_Static_assert({claim}, \"{claim}\");\n");
        let asserts = claims.iter().flat_map(|claims| claims()).map(assert);
        let code: String = headers.split(' ').map(include).chain(asserts).collect();

        let mut cc = Command::new("cc");
        cc.args(["-w", "-fsyntax-only", "-x", "c", "-"]);
        let mut cc = cc.stdin(Stdio::piped()).spawn().unwrap();
        cc.stdin.take().unwrap().write_all(code.as_bytes()).unwrap();
        assert!(cc.wait().unwrap().success());
    }
}
