//! The most that a GPU can do, by its maker's data sheet.

use std::str::FromStr;

/// A kind of arithmetic, or memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Resource {
    Fp64,
    Fp32,
    Tf32,
    /// FP16 is as fast.
    Bf16,
    Fp8,
    Int8,
    Memory,
}

const NAMES: [&str; 7] = ["fp64", "fp32", "tf32", "bf16", "fp8", "int8", "memory"];

impl Resource {
    pub fn name(self) -> &'static str {
        NAMES[self as usize]
    }

    /// The arithmetic that the name of a library's matrix kernel states.
    pub fn of_kernel(name: &str) -> Option<Self> {
        #[rustfmt::skip]
        const MARKS: [(Resource, &[&str]); 4] = [
            (Resource::Tf32, &["tf32", "tensorop_s1688gemm_", "tensorop_s1688fprop_", "tensorop_s1688dgrad_", "tensorop_s1688wgrad_"]),
            (Resource::Fp8, &["e4m3", "e5m2", "nvjet_qq", "_qqt"]),
            (Resource::Bf16, &["bf16", "bfloat16", "f16f16", "_fp16_", "_f16_", "_tst_", "_tss_", "_hsh_", "_hss_"]),
            (Resource::Fp32, &["sgemm", "ffma", "_simt_", "scudnn", "sconvolve", "convolve_sgemm", "_f32_notf32"]),
        ];
        MARKS.iter().find(|(_, marks)| marks.iter().any(|mark| name.contains(mark))).map(|it| it.0)
    }
}

/// By [`Resource`]: dense teraoperations a second, or gigabytes. Zero is unknown.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Peaks([f64; 7]);

/// The words in a GPU's name, its count of multiprocessors, and its peaks. The first that fits is taken.
#[rustfmt::skip]
const GPUS: [(&str, u32, [f64; 7]); 17] = [
    ("V100 SXM2", 80, [7.8, 15.7, 0.0, 125.0, 0.0, 0.0, 900.0]),
    ("V100 PCIE", 80, [7.0, 14.0, 0.0, 112.0, 0.0, 0.0, 900.0]),
    ("T4", 40, [0.0, 8.1, 0.0, 65.0, 0.0, 130.0, 320.0]),
    ("A10", 72, [0.0, 31.2, 62.5, 125.0, 0.0, 250.0, 600.0]),
    ("A100 40GB", 108, [19.5, 19.5, 156.0, 312.0, 0.0, 624.0, 1555.0]),
    ("A100 80GB PCIE", 108, [19.5, 19.5, 156.0, 312.0, 0.0, 624.0, 1935.0]),
    ("A100 80GB", 108, [19.5, 19.5, 156.0, 312.0, 0.0, 624.0, 2039.0]),
    ("L4", 58, [0.0, 30.3, 60.0, 121.0, 242.5, 242.5, 300.0]),
    ("L40S", 142, [0.0, 91.6, 183.0, 362.0, 733.0, 733.0, 864.0]),
    ("H100 PCIE", 114, [51.0, 51.0, 378.0, 756.0, 1513.0, 1513.0, 2000.0]),
    ("H100 NVL", 132, [60.0, 60.0, 417.5, 835.5, 1670.5, 1670.5, 3900.0]),
    ("H100 HBM3", 132, [67.0, 67.0, 494.5, 989.5, 1979.0, 1979.0, 3350.0]),
    ("H200 NVL", 132, [60.0, 60.0, 417.5, 835.5, 1670.5, 1670.5, 4800.0]),
    ("H200", 132, [67.0, 67.0, 494.5, 989.5, 1979.0, 1979.0, 4800.0]),
    ("B200", 148, [37.0, 75.0, 1100.0, 2250.0, 4500.0, 4500.0, 8000.0]),
    ("MI300X", 304, [163.4, 163.4, 653.7, 1307.4, 2614.9, 2614.9, 5300.0]),
    ("MI325X", 304, [163.4, 163.4, 653.7, 1307.4, 2614.9, 2614.9, 6000.0]),
];

/// What a large copy from pinned memory reaches, in bytes a nanosecond: about four fifths of 16 lanes of the GPU's PCIe.
pub fn pinned_copy_rate(gpu: &str) -> f64 {
    let is_any = |models: &str| models.split(' ').any(|model| has_word(gpu, model));
    match () {
        () if is_any("H100 H200 H800 H20 GH200 B200 B300 GB200 MI300X MI325X") => 50.0,
        () if is_any("A100 A800 A10 A10G A30 A40 L4 L40 L40S") => 25.0,
        () => 12.0,
    }
}

fn has_word(name: &str, word: &str) -> bool {
    name.split([' ', '-']).any(|own| own.eq_ignore_ascii_case(word))
}

impl Peaks {
    /// A part of a GPU, as under MIG, has fewer `multiprocessors`, and no known peaks. Zero is an unknown count.
    pub fn of_gpu(name: &str, multiprocessors: u32) -> Self {
        let has = |word: &str| has_word(name, word);
        let known = GPUS.iter().find(|(words, ..)| words.split(' ').all(has) && !has("MIG"));
        known.filter(|it| [0, it.1].contains(&multiprocessors)).map(|it| Self(it.2)).unwrap_or_default()
    }

    pub fn with_memory(bytes_per_second: f64) -> Self {
        let mut peaks = Self::default();
        peaks.0[Resource::Memory as usize] = bytes_per_second / 1e9;
        peaks
    }

    pub fn or(self, other: Self) -> Self {
        Self(std::array::from_fn(|at| if self.0[at] > 0.0 { self.0[at] } else { other.0[at] }))
    }

    /// Operations or bytes.
    pub fn per_nanosecond(&self, resource: Resource) -> Option<f64> {
        let peak = Some(self.0[resource as usize]).filter(|&peak| peak > 0.0)?;
        Some(if resource == Resource::Memory { peak } else { peak * 1e3 })
    }
}

impl FromStr for Peaks {
    type Err = String;

    /// Such as `bf16=800,memory=3000`.
    fn from_str(text: &str) -> Result<Self, String> {
        let mut peaks = Self::default();
        for item in text.split(',') {
            let (name, value) = item.split_once('=').ok_or("expected NAME=NUMBER, such as bf16=800")?;
            let at = NAMES.iter().position(|known| *known == name.replace("fp16", "bf16"));
            let value = value.parse().ok().filter(|value| (1e-3..1e9).contains(value));
            peaks.0[at.ok_or_else(|| format!("expected one of {}", NAMES.join(", ")))?] =
                value.ok_or("a peak is a positive number of TFLOP/s, or for memory of GB/s")?;
        }
        Ok(peaks)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_whole_gpu_of_a_known_model_has_peaks() {
        let memory = |name, count| Peaks::of_gpu(name, count).per_nanosecond(Resource::Memory);
        assert_eq!(memory("NVIDIA A100-SXM4-80GB", 108), Some(2039.0));
        assert_eq!(memory("NVIDIA A100 80GB PCIe", 0), Some(1935.0));
        for (name, count) in [("NVIDIA GH200 480GB", 132), ("NVIDIA H200", 16), ("NVIDIA H200 MIG 1g.18gb", 0), ("", 0)]
        {
            assert_eq!(memory(name, count), None, "{name}");
        }
    }

    #[test]
    fn stated_peaks_override_only_their_own() {
        let peaks = "fp16=800".parse::<Peaks>().unwrap().or(Peaks::of_gpu("NVIDIA H200", 132));
        assert_eq!([Resource::Bf16, Resource::Memory].map(|it| peaks.per_nanosecond(it)), [Some(8e5), Some(4800.0)]);
        assert!(["bf16", "fp4=1", "fp8=0", "fp8=nan"].iter().all(|text| text.parse::<Peaks>().is_err()));
    }
}
