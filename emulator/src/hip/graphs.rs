//! Graphs and their launches.

use std::collections::BTreeSet;
use std::ffi::c_void;
use std::sync::{Arc, Mutex};

use super::command::{Command, Operation};
use super::counts::get_counts_buffer;
use super::entry_point::{OutParam, define_entry_points};
use super::error::*;
use super::runtime::Handle;
use super::user_objects::UserObject;

/// A `hipGraph_t` or a `hipGraphExec_t` points to one, and owns a strong count of its `Arc`.
#[derive(Default)]
pub struct Graph(Mutex<GraphContents>);

#[derive(Default, Clone)]
struct GraphContents {
    /// Each node's operation and the indices of its dependencies, which precede it.
    nodes: Vec<(Operation, Vec<usize>)>,
    user_objects: Vec<Arc<UserObject>>,
}

impl Graph {
    /// Returns the index of the new node.
    pub fn add_node(&self, operation: Operation, dependencies: Vec<usize>) -> usize {
        let nodes = &mut self.0.lock().unwrap().nodes;
        nodes.push((operation, dependencies));
        nodes.len() - 1
    }

    /// Returns the indices of the nodes on which no node depends.
    pub fn find_leaf_nodes(&self) -> BTreeSet<usize> {
        let nodes = &self.0.lock().unwrap().nodes;
        let mut leaves = BTreeSet::from_iter(0..nodes.len());
        for dependency in nodes.iter().flat_map(|node| &node.1) {
            leaves.remove(dependency);
        }
        leaves
    }

    pub fn retain_user_object(&self, object: Arc<UserObject>) {
        self.0.lock().unwrap().user_objects.push(object);
    }
}

fn clone_contents(graph: Option<&Graph>) -> HipResult<GraphContents> {
    Ok(graph.ok_or(hipErrorInvalidValue)?.0.lock().unwrap().clone())
}

/// # Safety
/// `graph` must be null or a live handle, and must not be used again.
unsafe fn destroy_graph(graph: *const Graph) -> HipResult {
    if graph.is_null() {
        return Err(hipErrorInvalidValue);
    }
    // SAFETY: a live handle owns a strong count.
    unsafe { Arc::decrement_strong_count(graph) };
    Ok(())
}

define_entry_points! {
    // An executable is a clone of its graph, and a clone retains the user objects (`ihipGraphInstantiate`,
    // hip_graph.cpp; `Graph::clone`, hip_graph_internal.cpp).
    fn hipGraphInstantiate(_, out: OutParam<*const Graph>, graph: Option<&Graph>, _: *mut c_void, _: *mut u8, _: usize) {
        let executable = Arc::new(Graph(Mutex::new(clone_contents(graph)?)));
        out.ok_or(hipErrorInvalidValue)?.write(Arc::into_raw(executable));
        Ok(())
    }

    fn hipGraphDestroy(_, graph: *const Graph) {
        // SAFETY: the caller guarantees that `graph` is live, and does not use it again.
        unsafe { destroy_graph(graph) }
    }

    fn hipGraphExecDestroy(_, executable: *const Graph) {
        // SAFETY: the caller guarantees that `executable` is live, and does not use it again.
        unsafe { destroy_graph(executable) }
    }

    // A launch retains its executable until it is complete (`GraphExec::Run`, hip_graph_internal.cpp).
    fn hipGraphLaunch(runtime, executable: Option<&Graph>, stream: Handle) {
        let GraphContents { nodes, user_objects } = clone_contents(executable)?;
        let release_user_objects: Operation = Arc::new(move |_, _| {
            let _captured = &user_objects;
            Ok(())
        });
        runtime.submit_command(|state| {
            state.check_not_capturing(stream, "hipGraphLaunch, whose capture is not emulated,")?;
            let start = state.enqueue_command(stream, None, Vec::new())?;
            let stream_error = &state.get_stream(stream)?.error;
            let mut commands: Vec<Arc<Command>> = Vec::new();
            for (operation, dependencies) in nodes {
                let dependencies = dependencies.iter().map(|&index| &commands[index]).chain([&start]);
                commands.push(Command::new(Some(operation), dependencies.cloned().collect(), stream_error.clone()));
            }
            state.enqueue_command(stream, Some(release_user_objects), commands).map(Some)
        })
    }

    fn hiptileEmulatorRunNode(runtime, executable: Option<&Graph>, index: usize) {
        runtime.wait_for_all_streams();
        clone_contents(executable)?.nodes.get(index).ok_or(hipErrorNotFound)?.0(&runtime.device, get_counts_buffer())
    }
}
