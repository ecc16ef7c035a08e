//! The tiers and extensions that this CPU can test, so that none is run twice or skipped in silence.

use std::fmt;

use anyhow::Result;

use crate::conform;
use crate::shell::{Run, TIERS, command};

/// Each extension, and the tier that it extends.
const EXTENSIONS: [(&str, &str); 6] = [
    ("AVX-512 VNNI", "avx512"),
    ("AVX-512 BF16", "avx512"),
    ("AVX-VNNI", "avx2"),
    ("sdot", "neon"),
    ("i8mm", "neon"),
    ("AMX", "avx512"),
];

/// The environment of one run of the tests.
pub(crate) struct Settings {
    tier: &'static str,
    extensions: &'static str,
}

impl Settings {
    /// Whether only some kernels differ from those of the tier alone.
    pub(crate) fn is_extension(&self) -> bool {
        !self.extensions.is_empty()
    }

    /// The emulation of AMX allocates its registers, which the hardware does not.
    pub(crate) fn has_true_costs(&self) -> bool {
        self.extensions != "amx-emulated"
    }

    pub(crate) fn variables(&self) -> [(&str, &str); 2] {
        [("TILEWISE_TIER", self.tier), ("TILEWISE_EXTENSIONS", self.extensions)]
    }
}

pub(crate) struct Coverage {
    /// The best tier comes first. No two of these run the same kernels.
    pub(crate) settings: Vec<Settings>,
    tested: Vec<&'static str>,
    untested: Vec<&'static str>,
}

impl Coverage {
    pub(crate) fn detect() -> Result<Self> {
        let (mut tested, mut untested) = (Vec::new(), Vec::new());
        let runner = conform::build()?;
        for tier in TIERS {
            // A tier that the CPU lacks falls back to another, whose name the runner then prints.
            let chosen = command(&runner).env("TILEWISE_TIER", tier).read()?;
            if chosen.trim() == format!("tier {tier}") { &mut tested } else { &mut untested }
                .push(tier);
        }
        let mut settings =
            Vec::from_iter(tested.iter().map(|&tier| Settings { tier, extensions: "" }));
        let best = tested[0];
        let mut has_extension = false;
        for ((name, tier), is_present) in EXTENSIONS.into_iter().zip(detect_extensions()) {
            has_extension |= is_present && tier == best;
            if is_present && tested.contains(&tier) { &mut tested } else { &mut untested }
                .push(name);
        }
        settings.extend(has_extension.then_some(Settings { tier: best, extensions: "off" }));
        let amx = tested.contains(&"AMX").then_some("amx");
        let bf16_units = ["emulated", "amx-emulated"].into_iter().chain(amx);
        settings.extend(bf16_units.map(|extensions| Settings { tier: best, extensions }));
        Ok(Self { settings, tested, untested })
    }
}

impl fmt::Display for Coverage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            f,
            "Tested: {}, and the emulations of i8mm, AVX-512 BF16 and AMX.",
            self.tested.join(", ")
        )?;
        write!(f, "Not tested, because this CPU lacks them: {}.", self.untested.join(", "))
    }
}

/// Whether the CPU has each of the [`EXTENSIONS`].
fn detect_extensions() -> [bool; EXTENSIONS.len()] {
    cfg_select! {
        target_arch = "x86_64" => {
            use std::arch::is_x86_feature_detected as has;
            [has!("avx512vnni"), has!("avx512bf16"), has!("avxvnni"), false, false, has_amx()]
        }
        target_arch = "aarch64" => {
            use std::arch::is_aarch64_feature_detected as has;
            [false, false, false, has!("dotprod"), has!("i8mm"), false]
        }
        _ => [false; _],
    }
}

/// `is_x86_feature_detected` does not know AMX on stable Rust, and we use it only on Linux.
#[cfg(target_arch = "x86_64")]
fn has_amx() -> bool {
    std::fs::read_to_string("/proc/cpuinfo").is_ok_and(|listing| listing.contains(" amx_bf16"))
}
