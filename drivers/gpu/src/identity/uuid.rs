//! A GPU's UUID, the one name that CUDA, NVML and every process agree on.

#![forbid(unsafe_code)]

use std::fmt;

/// A UUID as `nvidia-smi -L` prints it: `GPU-` or `MIG-`, then 8-4-4-4-12 hexadecimal digits.
#[derive(Clone, Debug, PartialEq, Eq, Hash, serde::Serialize)]
pub struct Uuid(pub(super) String);

impl Uuid {
    /// From CUDA's 16 bytes, which do not say whether they name a MIG instance.
    pub fn from_bytes(bytes: [u8; 16]) -> Self {
        let mut text = format!("GPU-{:032x}", u128::from_be_bytes(bytes));
        for digits_before in [20, 16, 12, 8] {
            text.insert("GPU-".len() + digits_before, '-');
        }
        Self(text)
    }

    /// The same digits, as the name of a MIG instance.
    pub(super) fn to_mig(&self) -> Self {
        Self(format!("MIG-{}", digits(&self.0)))
    }

    /// Whether `name` is this UUID or its start. Case and the `GPU-` or `MIG-` do not matter,
    /// because without NVML an instance cannot be told from a GPU.
    pub(super) fn answers_to(&self, name: &str) -> bool {
        let name = digits(name);
        let start = digits(&self.0).get(..name.len());
        !name.is_empty() && start.is_some_and(|start| start.eq_ignore_ascii_case(name))
    }
}

fn digits(text: &str) -> &str {
    let is_label = |label: &str| {
        ["GPU-", "MIG-"]
            .iter()
            .any(|l| l.eq_ignore_ascii_case(label))
    };
    match text.split_at_checked(4) {
        Some((label, digits)) if is_label(label) => digits,
        _ => text,
    }
}

impl fmt::Display for Uuid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_print_in_order_in_five_groups() {
        let uuid = Uuid::from_bytes(0x0011_2233_4455_6677_8899_aabb_ccdd_eeff_u128.to_be_bytes());
        assert_eq!(uuid.0, "GPU-00112233-4455-6677-8899-aabbccddeeff");
        assert_eq!(uuid.to_mig().0, "MIG-00112233-4455-6677-8899-aabbccddeeff");
    }
}
