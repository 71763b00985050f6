//! Direct calls of the HIP runtime that the library has loaded: streams, captures and graphs.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::LazyLock;

use hiptile::{Device, Stream};
use libloading::os::unix::{Library, RTLD_LAZY};

pub type Handle = *mut c_void;

/// The runtime or the emulator. A device must have been opened before the first use.
pub static RUNTIME: LazyLock<Library> = LazyLock::new(|| {
    // SAFETY: `RTLD_NOLOAD` opens only a loaded library, so no initializer runs.
    let open = |name| unsafe { Library::open(Some(name), RTLD_LAZY | libc::RTLD_NOLOAD) };
    (open("libamdhip64.so.7").or_else(|_| open("libamdhip64.so.6"))).expect("HIP is loaded")
});

/// Calls a function of [`RUNTIME`], and returns its result, which by default is a `hipError_t`.
macro_rules! call_hip {
    ($name:ident($($argument:expr => $type:ty),*)) => {
        call_hip!($name($($argument => $type),*) -> i32)
    };
    ($name:ident($($argument:expr => $type:ty),*) -> $result:ty) => {{
        type Function = unsafe extern "C" fn($($type),*) -> $result;
        // SAFETY: each use gives the function's signature, and passes live handles.
        unsafe { $crate::hip::RUNTIME.get::<Function>(stringify!($name)).unwrap()($($argument),*) }
    }};
}
pub(crate) use call_hip;

/// A non-blocking stream that the library does not own, like a framework's. Only such a stream can
/// be captured.
pub struct ExternalStream {
    pub stream: Stream,
    pub handle: Handle,
}

impl ExternalStream {
    pub fn new(device: Device) -> Self {
        let mut handle = null_mut();
        assert_eq!(
            call_hip!(hipStreamCreateWithFlags(&mut handle => *mut Handle, 1 => u32)),
            0
        );
        // SAFETY: the handle is a stream of `device`, and a test that destroys it first drops its tensors.
        let stream = unsafe { Stream::from_raw(device, handle) };
        Self { stream, handle }
    }

    /// Captures in the global mode. Like PyTorch, it destroys the graph and keeps only its executable.
    pub fn capture(&self, record: impl FnOnce()) -> GraphExec {
        let (mut graph, mut executable) = (null_mut(), null_mut());
        assert_eq!(
            call_hip!(hipStreamBeginCapture(self.handle => Handle, 0 => i32)),
            0
        );
        record();
        assert_eq!(
            call_hip!(hipStreamEndCapture(self.handle => Handle, &mut graph => *mut Handle)),
            0
        );
        let status = call_hip!(hipGraphInstantiate(
            &mut executable => *mut Handle, graph => Handle, 0 => usize, 0 => usize, 0 => usize
        ));
        assert_eq!(
            (status, call_hip!(hipGraphDestroy(graph => Handle))),
            (0, 0)
        );
        GraphExec(executable)
    }
}

/// A `hipGraphExec_t`.
pub struct GraphExec(pub Handle);

impl GraphExec {
    pub fn launch(&self, stream: &ExternalStream) {
        assert_eq!(
            call_hip!(hipGraphLaunch(self.0 => Handle, stream.handle => Handle)),
            0
        );
    }
}

impl Drop for GraphExec {
    fn drop(&mut self) {
        call_hip!(hipGraphExecDestroy(self.0 => Handle));
    }
}
