//! C structs that we read, without NVIDIA's headers at build time. A test checks them against the headers.

/// Declares the leading fields of a C struct, under their C names. Fields that start with `_` are skipped over.
/// `from` is the oldest numbered version of the struct that must match. `if newer` marks one that the oldest headers lack.
macro_rules! c_structs {
    ($($name:ident = $c_name:literal $(from $version:literal)? $(if $newer:ident)? { $($field:ident: $type:ty,)* })*) => {
        $(
            #[repr(C)]
            #[derive(Clone, Copy)]
            #[allow(non_snake_case)]
            pub struct $name {
                $(pub $field: $type,)*
            }
        )*

        #[cfg(test)]
        pub const LAYOUTS: &[$crate::os::layout::Layout] = &[$($crate::os::layout::Layout {
            name: $c_name,
            oldest_version: 0 $(+ $version)?,
            is_newer: !stringify!($($newer)?).is_empty(),
            fields: &[$((stringify!($field), std::mem::offset_of!($name, $field), size_of::<$type>())),*],
        }),*];
    };
}

pub(crate) use c_structs;

#[cfg(test)]
pub struct Layout {
    pub name: &'static str,
    pub oldest_version: u32,
    pub is_newer: bool,
    /// Name, offset and size.
    pub fields: &'static [(&'static str, usize, usize)],
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;
    use std::fmt::Write;
    use std::process::Command;

    fn compile(source: &str, includes: &str, flag: &str) -> String {
        let file = tempfile::Builder::new().suffix(".cpp").tempfile().unwrap();
        std::fs::write(&file, source).unwrap();
        let includes = includes.split(':').map(|folder| format!("-I{folder}"));
        let output = Command::new("g++").args(includes).args([flag, "-w"]).arg(file.path()).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8_lossy(&output.stdout).into_owned()
    }

    #[test]
    #[ignore = "needs NVIDIA's headers in CUFLOW_INCLUDE; tests/run runs it against several versions"]
    fn structs_and_constants_match_the_headers() {
        let includes = std::env::var("CUFLOW_INCLUDE").unwrap();
        let mut source = String::from(
            "#include <cstddef>\n#include <cupti_activity.h>\n#include <nvml.h>\n#include <nvtx3/nvToolsExtPayload.h>\n",
        );
        // As a whole, this header compiles only with the cuda.h of its own release.
        let parameters = compile("#include <generated_cuda_meta.h>", &includes, "-E");
        source.extend(parameters.split_inclusive("_params;").filter(|part| {
            let is_last = |layout: &super::Layout| part.ends_with(&format!(" {};", layout.name));
            crate::cupti::MEMORY_LAYOUTS.iter().any(is_last)
        }));
        let headers = compile(&source, &includes, "-E");
        let declared = HashSet::<&str>::from_iter(headers.split(';').filter_map(|part| part.rsplit(' ').next()));
        let is_newest = headers.contains("CUPTI_ACTIVITY_KIND_HOST_LAUNCH");
        for layout in [crate::cupti::LAYOUTS, crate::cupti::MEMORY_LAYOUTS, crate::nvml::LAYOUTS, crate::nvtx::LAYOUTS]
            .into_iter()
            .flatten()
        {
            let versions = (layout.oldest_version..99).map(|version| match version {
                0 => layout.name.to_owned(),
                _ => format!("{}{version}", layout.name),
            });
            let versions: Vec<_> = versions.filter(|name| declared.contains(name.as_str())).collect();
            assert!(!versions.is_empty() || layout.is_newer && !is_newest, "the headers have no {}", layout.name);
            for name in versions {
                for (field, offset, size) in layout.fields.iter().filter(|field| !field.0.starts_with('_')) {
                    let test = format!("offsetof({name}, {field}) == {offset} && sizeof({name}::{field}) == {size}");
                    writeln!(source, "static_assert({test}, \"{name}::{field}\");").unwrap();
                }
            }
        }
        for &(name, value, is_newer) in crate::cupti::CONSTANTS {
            if is_newer && !is_newest && !headers.contains(name) {
                continue;
            }
            writeln!(source, "static_assert(CUPTI_{name} == {value}, \"{name}\");").unwrap();
        }
        compile(&source, &includes, "-fsyntax-only");
    }
}
