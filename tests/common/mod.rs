//! Instantiates tests for every back end.

/// Defines three tests for each function, whose first parameter is the back end. The GPU tests are
/// ignored by default; `cargo test --features rocm -- --ignored rocm` runs those for AMD.
macro_rules! on_every_backend {
    ($($(#[$attribute:meta])* fn $name:ident($backend:ident $($rest:tt)*) $body:block)*) => {$(
        #[rstest::rstest]
        #[case::cpu(hiptile::Backend::Cpu)]
        #[ignore = "needs an AMD GPU, or scripts/emulate"]
        #[case::rocm(hiptile::Backend::Rocm)]
        #[ignore = "needs an NVIDIA Hopper GPU"]
        #[case::cuda(hiptile::Backend::Cuda)]
        $(#[$attribute])*
        fn $name(#[case] $backend $($rest)*) $body
    )*};
}
