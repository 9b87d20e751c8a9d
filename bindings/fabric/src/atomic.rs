//! The arithmetic of atomics, which the target's provider carries out.

#![forbid(unsafe_code)]

use std::ffi::c_int;
use std::ops::{Add, Mul};

use crate::abi::fi;
use crate::endpoint::INLINE;
use crate::failure::{Errno, Result};

/// The three families of calls.
#[derive(Clone, Copy, PartialEq)]
pub enum Form {
    Update,
    Fetch,
    Compare,
}

/// An operation that is supported on its type.
#[derive(Clone, Copy)]
pub struct Atomic {
    pub form: Form,
    pub datatype: c_int,
    pub op: c_int,
}

impl Atomic {
    pub fn new(form: Form, datatype: c_int, op: c_int) -> Result<Self> {
        let is_bitwise = matches!(op, fi::BOR | fi::BAND | fi::BXOR | fi::MSWAP);
        let suits_type = match datatype {
            fi::INT8..=fi::UINT64 => true,
            fi::FLOAT | fi::DOUBLE => !is_bitwise,
            _ => false,
        };
        let suits_form = match op {
            fi::MIN..=fi::BXOR | fi::ATOMIC_WRITE => form != Form::Compare,
            fi::ATOMIC_READ => form == Form::Fetch,
            fi::CSWAP..=fi::MSWAP => form == Form::Compare,
            _ => false,
        };
        let atomic = Some(Self { form, datatype, op }).filter(|_| suits_type && suits_form);
        atomic.ok_or(Errno(libc::EOPNOTSUPP))
    }

    /// Of an element, in bytes.
    pub fn size(self) -> usize {
        match self.datatype {
            fi::INT8 | fi::UINT8 => 1,
            fi::INT16 | fi::UINT16 => 2,
            fi::INT32 | fi::UINT32 | fi::FLOAT => 4,
            _ => 8,
        }
    }

    /// How many arrays of arguments go with it: the operands, and then the values to compare with.
    pub fn arguments(self) -> usize {
        usize::from(self.op != fi::ATOMIC_READ) + usize::from(self.form == Form::Compare)
    }

    /// The most elements of one call.
    pub fn most(self) -> usize {
        INLINE / self.arguments().max(1) / self.size()
    }

    /// An element's new value. Each value is in the low bits of its word.
    pub fn apply(self, target: u64, operand: u64, compare: u64) -> u64 {
        macro_rules! on {
            ($read:expr, $write:expr, $add:expr, $multiply:expr) => {{
                let [old, new, other, zero] = [target, operand, compare, 0].map($read);
                let truth = |it: bool| $write(u8::from(it) as _);
                let swap_if = |it: bool| if it { operand } else { target };
                match self.op {
                    fi::MIN => swap_if(new < old),
                    fi::MAX => swap_if(new > old),
                    fi::SUM => $write($add(old, new)),
                    fi::PROD => $write($multiply(old, new)),
                    fi::LOR => truth(old != zero || new != zero),
                    fi::LAND => truth(old != zero && new != zero),
                    fi::LXOR => truth((old != zero) != (new != zero)),
                    fi::BOR => target | operand,
                    fi::BAND => target & operand,
                    fi::BXOR => target ^ operand,
                    fi::ATOMIC_WRITE => operand,
                    fi::CSWAP => swap_if(other == old),
                    fi::CSWAP_NE => swap_if(other != old),
                    fi::CSWAP_LE => swap_if(other <= old),
                    fi::CSWAP_LT => swap_if(other < old),
                    fi::CSWAP_GE => swap_if(other >= old),
                    fi::CSWAP_GT => swap_if(other > old),
                    fi::MSWAP => operand & compare | target & !compare,
                    _ => target,
                }
            }};
        }
        macro_rules! integer {
            ($type:ty) => {
                on!(
                    |it| it as $type,
                    |it: $type| it as u64,
                    <$type>::wrapping_add,
                    <$type>::wrapping_mul
                )
            };
        }
        macro_rules! float {
            ($type:ty) => {
                on!(
                    |it| <$type>::from_bits(it as _),
                    |it: $type| it.to_bits() as u64,
                    Add::add,
                    Mul::mul
                )
            };
        }
        match self.datatype {
            fi::INT8 => integer!(i8),
            fi::UINT8 => integer!(u8),
            fi::INT16 => integer!(i16),
            fi::UINT16 => integer!(u16),
            fi::INT32 => integer!(i32),
            fi::UINT32 => integer!(u32),
            fi::INT64 => integer!(i64),
            fi::UINT64 => integer!(u64),
            fi::FLOAT => float!(f32),
            _ => float!(f64),
        }
    }
}
