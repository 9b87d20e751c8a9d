//! The engines' statistics.

use std::cell::RefCell;
use std::ffi::{CString, c_char};
use std::mem::MaybeUninit;

use crate::arguments::given;
use crate::status::{c_text, corelane_status, guarded};

thread_local! {
    static TEXT: RefCell<CString> = RefCell::default();
}

/// Gives what `corelane stat --json` prints: all of this user's engines on the host, embedded ones too,
/// with what waits on each client. The text is valid until this thread calls this again, or ends.
#[unsafe(no_mangle)]
pub extern "C" fn corelane_stat(json: Option<&mut MaybeUninit<*const c_char>>) -> corelane_status {
    guarded(|| {
        let json = given(json, "json")?.write(std::ptr::null());
        let text = c_text(corelane_dynamic::stat()?);
        *json = text.as_ptr();
        TEXT.set(text);
        Ok(())
    })
}
