//! Gives the shared library HIP's SONAME, so that `dlopen` finds it where it is preloaded.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,libamdhip64.so.7");
}
