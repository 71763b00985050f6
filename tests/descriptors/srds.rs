//! Buffer resources and architectures.

use fastrand::Rng;
use hiptile::descriptor::{AmdArch, DescriptorError, Srd};
use rstest::rstest;

const KV_CACHE_BYTES: u64 = 8_602_868_736;

#[rstest]
#[case("gfx90a", 0x0002_0000, 64)]
#[case("gfx942:sramecc+:xnack-", 0x0002_0000, 64)]
#[case("gfx950", 0x0002_0000, 64)]
#[case("gfx1100", 0x3100_4000, 32)]
#[case("gfx1201", 0x3100_4000, 32)]
#[case("gfx11-generic", 0x3100_4000, 32)]
#[case("gfx12-generic", 0x3100_4000, 32)]
fn words_match_the_target(#[case] arch: AmdArch, #[case] config: u32, #[case] wave_size: u32) {
    assert_eq!(
        Srd::new(arch, 0x7F12_3456_7800, 4096).unwrap().words(),
        [0x3456_7800, 0x7F12, 4096, config]
    );
    assert_eq!(arch.wave_size(), wave_size);
}

#[rstest]
fn unsupported_architectures_are_rejected(
    #[values("gfx908", "gfx1030", "gfx94", "sm_90a", "")] name: &str,
) {
    let message = name.parse::<AmdArch>().unwrap_err().to_string();
    assert!(
        message.contains(&format!("{name:?}")) && message.contains("gfx942"),
        "{message}"
    );
}

#[test]
fn windows_cover_every_page_within_the_allocation() {
    let mut rng = Rng::with_seed(7);
    let address = 0x7F00_F000_0000;
    let pages = [0, 2_097_152, 4_194_304, 8_388_608, 8_401_238];
    for page in pages
        .into_iter()
        .chain((0..1000).map(|_| rng.u64(..8_401_239)))
    {
        let window = Srd::window(AmdArch::Gfx950, address, KV_CACHE_BYTES, page * 1024).unwrap();
        let end = window.base() + u64::from(window.num_records());
        assert_eq!(
            end,
            (window.base() + (1 << 31)).min(address + KV_CACHE_BYTES)
        );
        assert_eq!(
            window.offset_of(address + page * 1024 + 1008, 16),
            Some(1008)
        );
        assert_eq!(
            (
                window.offset_of(end - 15, 16),
                window.offset_of(window.base() - 1, 1)
            ),
            (None, None)
        );
        assert_eq!(
            window.crosses_4gib(),
            window.base() >> 32 != (end - 1) >> 32
        );
        assert!(Srd::MASKED_OFFSET >= window.num_records());
    }
}

#[test]
fn invalid_ranges_are_rejected() {
    let (arch, start, bytes) = (AmdArch::Gfx942, KV_CACHE_BYTES + 1, KV_CACHE_BYTES);
    assert_eq!(
        Srd::window(arch, 0, bytes, start),
        Err(DescriptorError::WindowOutsideAllocation { start, bytes })
    );
    for address in [(1 << 48) - 15, 1 << 48, u64::MAX] {
        assert_eq!(
            Srd::new(arch, address, 16),
            Err(DescriptorError::AddressTooHigh { address, bytes: 16 })
        );
    }
}
