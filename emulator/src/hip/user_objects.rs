//! User objects: destructors that run when the last graph or launch that retains them is gone.

use std::sync::Arc;

use super::entry_point::{OutParam, define_entry_points, write_output};
use super::error::*;
use super::graphs::Graph;

/// `hipUserObjectNoDestructorSync`.
const NO_DESTRUCTOR_SYNC: u32 = 1;
/// `hipGraphUserObjectMove`.
const MOVE_REFERENCES: u32 = 1;

/// A `hipUserObject_t` points to one, and each of its references is a strong count of the `Arc`.
pub struct UserObject {
    payload: usize,
    destructor: unsafe extern "C" fn(usize),
}

impl Drop for UserObject {
    fn drop(&mut self) {
        // SAFETY: the caller of `hipUserObjectCreate` guarantees that `destructor` accepts `payload`.
        unsafe { (self.destructor)(self.payload) }
    }
}

define_entry_points! {
    fn hipUserObjectCreate(
        _, out: OutParam<*const UserObject>, payload: usize, destructor: Option<unsafe extern "C" fn(usize)>,
        reference_count: u32, flags: u32
    ) {
        let destructor = destructor.filter(|_| out.is_some() && flags == NO_DESTRUCTOR_SYNC);
        let destructor = destructor.filter(|_| reference_count > 0).ok_or(hipErrorInvalidValue)?;
        let object = Arc::new(UserObject { payload, destructor });
        (1..reference_count).for_each(|_| std::mem::forget(object.clone()));
        write_output(out, Arc::into_raw(object))
    }

    fn hipUserObjectRelease(_, object: *const UserObject, count: u32) {
        if object.is_null() || count == 0 {
            return Err(hipErrorInvalidValue);
        }
        // SAFETY: the caller owns `count` references.
        (0..count).for_each(|_| unsafe { Arc::decrement_strong_count(object) });
        Ok(())
    }

    fn hipGraphRetainUserObject(_, graph: Option<&Graph>, object: *const UserObject, count: u32, flags: u32) {
        let graph = graph.ok_or(hipErrorInvalidValue)?;
        if object.is_null() || count == 0 || flags > MOVE_REFERENCES {
            return Err(hipErrorInvalidValue.with_diagnostic(format!("object {object:?}, count {count}, flags {flags}")));
        }
        for _ in 0..count {
            // SAFETY: the caller owns a reference, or with `MOVE_REFERENCES` transfers `count` of them.
            let reference = unsafe {
                if flags != MOVE_REFERENCES {
                    Arc::increment_strong_count(object);
                }
                Arc::from_raw(object)
            };
            graph.retain_user_object(reference);
        }
        Ok(())
    }
}
