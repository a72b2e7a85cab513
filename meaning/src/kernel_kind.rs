//! What a kernel does, by its name.

use crate::Name;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum KernelClass {
    MatrixProduct,
    Attention,
    Convolution,
    Elementwise,
    /// With normalisations, softmax, scans and sorts.
    Reduction,
    /// It exchanges data with other GPUs, and so waits for them.
    Communication,
    Copy,
    Other,
}

/// Parts of function names, in lower case and without underscores. The first class with a match wins.
#[rustfmt::skip]
const PARTS: [(KernelClass, &[&str]); 7] = [
    (KernelClass::Communication, &[
        "nccl", "rccl", "msccl", "nvshmem", "rocshmem", "deepep", "ep::internode", "crossdevicereduce", "multimem",
        "allreduce", "allgather", "reducescatter", "alltoall", "quickreduce", "hcombroadcast", "hcomsend", "hcomreceive",
        "hcombatchsendrecv",
    ]),
    (KernelClass::Attention, &["attention", "attn", "fmha", "flashfwd", "flashbwd", "sdpa", "pagedkv", "kvcachekernel"]),
    (KernelClass::Convolution, &["convolve", "convolution", "conv1d", "conv2d", "conv3d", "convdepthwise", "fprop", "dgrad", "wgrad", "winograd", "igemm", "scudnn", "miopensp3"]),
    (KernelClass::MatrixProduct, &["gemm", "gemv", "nvjet", "xmma", "cutlass", "matmul", "cijk", "bmm", "tritontem", "tritonmm"]),
    (KernelClass::Reduction, &["reduc", "norm", "softmax", "tritonred", "tritonper", "scan", "sort", "topk", "bnfw", "bnbw", "pool", "nllloss"]),
    (KernelClass::Copy, &["copy", "memcpy", "memset", "transpose", "nchwtonhwc", "nhwctonchw"]),
    (KernelClass::Elementwise, &["elementwise", "tritonpoi", "multitensorapply", "loopfusion", "dropout", "actandmul", "silu", "gelu", "relu", "rotary"]),
];

/// Parts of the names of kernels that only a backward pass or an optimiser runs.
const TRAINING: [&str; 8] = ["backward", "bwd", "bprop", "grad", "adam", "sgd", "optimizer", "multitensorapply"];

impl KernelClass {
    #[rustfmt::skip]
    pub const ALL: [Self; 8] = [
        Self::MatrixProduct, Self::Attention, Self::Convolution, Self::Elementwise, Self::Reduction, Self::Communication,
        Self::Copy, Self::Other,
    ];

    /// By the function and its namespaces alone, since any kernel may have a parameter of one of NCCL's types.
    pub fn of(name: &Name) -> Self {
        match Self::matching(qualified(name)) {
            // CUTLASS's entry points take what they do as a template argument.
            Some(Self::MatrixProduct) => Self::matching(&name.full)
                .filter(|class| matches!(class, Self::Attention | Self::Convolution))
                .unwrap_or(Self::MatrixProduct),
            class => class.unwrap_or(Self::Other),
        }
    }

    fn matching(name: &str) -> Option<Self> {
        let name = folded(name);
        PARTS.iter().find(|(_, parts)| parts.iter().any(|part| name.contains(part))).map(|&(class, _)| class)
    }

    /// By the start of its name.
    pub fn named(start: &str) -> Option<Self> {
        let mut found = Self::ALL.into_iter().filter(|class| class.name().starts_with(start));
        found.next().filter(|_| found.next().is_none())
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::MatrixProduct => "matrix product",
            Self::Attention => "attention",
            Self::Convolution => "convolution",
            Self::Elementwise => "elementwise",
            Self::Reduction => "reduction",
            Self::Communication => "communication",
            Self::Copy => "copy",
            Self::Other => "other",
        }
    }
}

fn folded(name: &str) -> String {
    name.chars().filter(|&character| character != '_').map(|character| character.to_ascii_lowercase()).collect()
}

/// The function with its namespaces, and without its return type, template arguments or parameters.
fn qualified(name: &Name) -> &str {
    let function = name.short.split(['<', '(']).next().unwrap_or_default();
    let Some(start) = name.full.find(function) else { return function };
    &name.full[name.full[..start].rfind([' ', '>']).map_or(0, |before| before + 1)..start + function.len()]
}

/// Quicker than [`KernelClass::of`].
pub fn is_communication(name: &Name) -> bool {
    let name = folded(qualified(name));
    PARTS[0].1.iter().any(|part| name.contains(part))
}

/// Of a kernel that communicates.
pub fn is_send_or_receive(name: &Name) -> bool {
    crate::has_any(&folded(qualified(name)), "send receive")
}

pub fn is_for_training(name: &Name) -> bool {
    let name = folded(&name.short);
    TRAINING.iter().any(|part| name.contains(part))
}

#[cfg(test)]
mod tests {
    use super::KernelClass::*;
    use super::*;

    #[test]
    fn kernels_of_real_libraries_get_their_class() {
        let cases = [
            ("ncclDevKernel_AllReduce_Sum_f32_RING_LL(ncclDevComm*)", Communication),
            ("rcclGenericKernel<1>", Communication),
            ("void vllm::cross_device_reduce_1stage<half, 8>(vllm::RankData*)", Communication),
            ("void (anonymous namespace)::multimem_all_reduce_kernel<c10::BFloat16, 16>(int)", Communication),
            ("void deep_ep::intranode::dispatch<8, 768>(int4*)", Communication),
            ("void flashinfer::trtllm_allreduce_fusion::allreduce_fusion_kernel_oneshot_lamport<1>()", Communication),
            ("void dpsk::ep::internode::combine<false, 8>(int4*)", Communication),
            ("nvshmemi_proxy_quiet_entrypoint", Communication),
            ("void cast<ncclBfloat16>(ncclComm*)", Other),
            ("void at::native::reduce_kernel<512, 1>(int)", Reduction),
            ("nvjet_sm90_tst_256x128_64x4_1x2_h_bz_coopA_NNT", MatrixProduct),
            ("Cijk_Alik_Bljk_BBS_BH_MT256x224x64", MatrixProduct),
            ("void cutlass::device_kernel<flash::FlashAttnFwdSm90<int> >(int)", Attention),
            ("cudnn_generated_fort_native_sdpa_sm90_flash_bprop_wgmma_f16", Attention),
            ("sm90_xmma_fprop_implicit_gemm_bf16bf16", Convolution),
            (
                "void at::native::vectorized_elementwise_kernel<4, at::native::CUDAFunctor_add<float> >(int)",
                Elementwise,
            ),
        ];
        cases.into_iter().for_each(|(name, class)| assert_eq!(KernelClass::of(&Name::new(name)), class, "{name}"));
    }
}
