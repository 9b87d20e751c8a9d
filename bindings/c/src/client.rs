//! Attaching and detaching, and a client's lanes.

use std::ffi::{CStr, CString, OsStr, c_char, c_int};
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::ptr;

use corelane::{Idle, Options, ThreadLevel};
use corelane_dynamic::{AnyLane, EngineChoice, Failure, Request, Turn, on_lane};

use crate::arguments::{self, c_string, duration, given, hand_out, utf8};
use crate::status::{c_text, corelane_status, guarded};

/// One thread: the one that attached, or opened the lane.
pub const CORELANE_THREAD_SINGLE: c_int = 0;
/// Any thread, one at a time.
pub const CORELANE_THREAD_SERIALIZED: c_int = 2;
/// Any threads at once.
pub const CORELANE_THREAD_MULTI: c_int = 3;

/// An embedded engine if there are settings for one. Else the daemon, if a socket is named or one
/// is running or restarting. Else an embedded engine.
pub const CORELANE_ENGINE_AUTO: u32 = 0;
/// The daemon.
pub const CORELANE_ENGINE_DAEMON: u32 = 1;
/// An engine in this process, which clients with equal settings share.
pub const CORELANE_ENGINE_EMBEDDED: u32 = 2;

/// A waiting thread polls for 200 microseconds, and then sleeps.
pub const CORELANE_IDLE_ADAPTIVE: u32 = 0;
/// A waiting thread keeps polling.
pub const CORELANE_IDLE_SPIN: u32 = 1;
/// A waiting thread sleeps at once.
pub const CORELANE_IDLE_SLEEP: u32 = 2;

/// Reach clients of the same engine through it, so that a core checks and copies.
pub const CORELANE_ATTACH_INDIRECT: u32 = 1;

/// How to attach. Zero is the default of every field but `size`.
#[repr(C)]
pub struct corelane_options {
    /// `sizeof(corelane_options)`.
    pub size: usize,
    /// The name that peers use. By default one is made up.
    pub name: *const c_char,
    /// The namespace, in place of `CORELANE_NAMESPACE`.
    pub name_space: *const c_char,
    /// `CORELANE_THREAD_*`, or the level that `MPI_Init_thread` provided.
    pub thread_mode: c_int,
    /// `CORELANE_ENGINE_AUTO`, `_DAEMON` or `_EMBEDDED`.
    pub engine: u32,
    /// The daemon's socket, in place of `CORELANE_SOCKET`.
    pub socket: *const c_char,
    /// An embedded engine's TOML file.
    pub config_file: *const c_char,
    /// An embedded engine's settings: strings like "select.transports=tcp", and then a null.
    pub settings: *const *const c_char,
    /// The GPU that this client works with: a UUID, the start of one, or a CUDA ordinal.
    pub gpu: *const c_char,
    /// The deadline of blocking calls, and of operations that set none. 30 s by default.
    pub timeout_ns: u64,
    /// How many operations a lane may have in flight, up to 65,536. 1,024 by default.
    pub depth: usize,
    /// `CORELANE_IDLE_*`.
    pub idle: u32,
    /// `CORELANE_ATTACH_*`.
    pub flags: u32,
}

/// An attached application.
pub struct corelane_client {
    pub(crate) lane: corelane_lane,
}

/// Where operations are posted and messages arrive.
pub struct corelane_lane {
    any: AnyLane,
    address: CString,
    is_first: bool,
}

impl corelane_lane {
    fn new(any: AnyLane, is_first: bool) -> Result<Self, Failure> {
        // SAFETY: no other thread has the lane yet.
        let address = c_text(on_lane!(unsafe { any.enter()? }, |lane| lane.address()));
        Ok(Self {
            any,
            address,
            is_first,
        })
    }
}

#[inline(always)]
pub(crate) fn enter(lane: Option<&corelane_lane>) -> Result<Turn<'_>, Failure> {
    // SAFETY: the header makes overlapping calls in `serialized` mode the caller's fault.
    unsafe { given(lane, "lane")?.any.enter() }
}

pub(crate) fn enter_client(client: Option<&corelane_client>) -> Result<Turn<'_>, Failure> {
    enter(Some(&given(client, "client")?.lane))
}

fn unknown(field: &str, value: u32) -> Failure {
    Failure::invalid(format!("options.{field} cannot be {value}"))
}

impl corelane_options {
    /// # Safety
    /// Each pointer is null or as its field's comment says.
    unsafe fn request(&self) -> Result<Request, Failure> {
        if self.flags & !CORELANE_ATTACH_INDIRECT != 0 {
            return Err(unknown("flags", self.flags));
        }
        let mut options = Options::new()
            .direct(self.flags & CORELANE_ATTACH_INDIRECT == 0)
            .idle(match self.idle {
                CORELANE_IDLE_ADAPTIVE => Idle::default(),
                CORELANE_IDLE_SPIN => Idle::Spin,
                CORELANE_IDLE_SLEEP => Idle::Sleep,
                other => return Err(unknown("idle", other)),
            });
        // SAFETY: the caller's promise.
        let string = |field| unsafe { c_string(field) };
        if let Some(name) = string(self.name) {
            options = options.name(utf8(name, "options.name")?);
        }
        if let Some(namespace) = string(self.name_space) {
            options = options.namespace(utf8(namespace, "options.name_space")?);
        }
        if let Some(gpu) = string(self.gpu) {
            options = options.gpu(utf8(gpu, "options.gpu")?);
        }
        if self.timeout_ns != 0 {
            options = options.timeout(duration(self.timeout_ns)?);
        }
        if self.depth != 0 {
            options = options.depth(self.depth);
        }
        let setting = |index| match self.settings.is_null() {
            true => None,
            // SAFETY: the list is read no further than its null.
            false => string(unsafe { *self.settings.add(index) }),
        };
        let path = |text: &CStr| PathBuf::from(OsStr::from_bytes(text.to_bytes()));
        Ok(Request {
            options,
            engine: match self.engine {
                CORELANE_ENGINE_AUTO => EngineChoice::Auto,
                CORELANE_ENGINE_DAEMON => EngineChoice::Daemon,
                CORELANE_ENGINE_EMBEDDED => EngineChoice::Embedded,
                other => return Err(unknown("engine", other)),
            },
            socket: string(self.socket).map(path),
            config_file: string(self.config_file).map(path),
            settings: (0..)
                .map_while(setting)
                .map(split)
                .collect::<Result<_, _>>()?,
            inline: None,
        })
    }
}

fn split(setting: &CStr) -> Result<(String, String), Failure> {
    let setting = utf8(setting, "a setting")?;
    let refuse = || Failure::Config(format!("write the setting {setting:?} as table.key=value"));
    let (key, value) = setting.split_once('=').ok_or_else(refuse)?;
    Ok((key.into(), value.into()))
}

/// Attaches to an engine. `options` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn corelane_attach(
    options: *const corelane_options,
    client: Option<&mut MaybeUninit<*mut corelane_client>>,
) -> corelane_status {
    let attach = || {
        // SAFETY: the header's contract.
        let options = unsafe { arguments::options(options)? };
        // SAFETY: the header's contract.
        let request = unsafe { options.request()? };
        let any = request.attach(|| ThreadLevel::from_mpi(options.thread_mode))?;
        corelane_lane::new(any, true).map(|lane| corelane_client { lane })
    };
    guarded(|| hand_out(client, attach))
}

/// Closes the first lane and frees the handle, from any thread. The client detaches, and its keys
/// die, once its further lanes are closed too.
#[unsafe(no_mangle)]
pub extern "C" fn corelane_detach(client: Option<Box<corelane_client>>) {
    guarded(|| {
        drop(client);
        Ok(())
    });
}

/// The client's first lane, which lives as long as the handle.
#[unsafe(no_mangle)]
pub extern "C" fn corelane_first_lane(client: Option<&corelane_client>) -> *mut corelane_lane {
    client.map_or(ptr::null_mut(), |it| ptr::from_ref(&it.lane).cast_mut())
}

/// Opens a further lane, with rings, an address and a thread mode of its own.
#[unsafe(no_mangle)]
pub extern "C" fn corelane_open_lane(
    client: Option<&corelane_client>,
    thread_mode: c_int,
    lane: Option<&mut MaybeUninit<*mut corelane_lane>>,
) -> corelane_status {
    let open = || enter_client(client)?.open_lane(ThreadLevel::from_mpi(thread_mode));
    guarded(|| hand_out(lane, || corelane_lane::new(open()?, false)))
}

/// Closes a further lane, from any thread, and abandons its operations. A first lane is left alone.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn corelane_close_lane(lane: *mut corelane_lane) {
    guarded(|| {
        // SAFETY: a handle that is not a first lane is a box from `corelane_open_lane`.
        unsafe {
            if lane.as_ref().is_some_and(|lane| !lane.is_first) {
                drop(Box::from_raw(lane));
            }
        }
        Ok(())
    });
}

/// What a peer passes to `corelane_peer_at` to reach this lane, as of the lane's opening.
#[unsafe(no_mangle)]
pub extern "C" fn corelane_address(lane: Option<&corelane_lane>) -> *const c_char {
    lane.map_or(ptr::null(), |lane| lane.address.as_ptr())
}

/// The lane's `CORELANE_THREAD_*`, or -1 for null.
#[unsafe(no_mangle)]
pub extern "C" fn corelane_thread_mode(lane: Option<&corelane_lane>) -> c_int {
    lane.map_or(-1, |lane| match lane.any.level() {
        ThreadLevel::Single => CORELANE_THREAD_SINGLE,
        ThreadLevel::Serialized => CORELANE_THREAD_SERIALIZED,
        _ => CORELANE_THREAD_MULTI,
    })
}
