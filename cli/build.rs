//! Builds the recorder and its inspector as shared libraries, for the command to carry inside itself.

use std::env;
use std::path::PathBuf;
use std::process::Command;

fn main() {
    let variable = |name| env::var_os(name).unwrap_or_else(|| panic!("cargo sets {name}"));
    let source = PathBuf::from(variable("DEP_CUFLOW_RECORDER_SOURCE"));
    let (target, target_folder) = (variable("TARGET"), PathBuf::from(variable("OUT_DIR")).join("recorder"));
    for input in
        ["", "../format", "../names", "../Cargo.toml"].map(|path| source.join(path)).iter().filter(|path| path.exists())
    {
        println!("cargo::rerun-if-changed={}", input.display());
    }

    for (name, folder) in [("recorder", ""), ("inspect", "inspect")] {
        // Always optimised, since it runs inside the user's program whatever the command was built for.
        let status = Command::new(variable("CARGO"))
            .args(["rustc", "--release", "--lib", "--crate-type=cdylib", "--manifest-path"])
            .arg(source.join(folder).join("Cargo.toml"))
            .args(["--target".as_ref(), target.as_os_str(), "--target-dir".as_ref(), target_folder.as_os_str()])
            // Its thread and handlers would outlive a `dlclose`.
            .args(["--", "-Clink-arg=-Wl,-z,nodelete"])
            // A function that the target's glibc lacks must fail the build, and not the user's program.
            .arg("-Clink-arg=-Wl,-z,defs")
            // The outer build lints the crate, and holds the lock on its own build folder.
            .env_remove("RUSTC_WORKSPACE_WRAPPER")
            .env_remove("CARGO_BUILD_BUILD_DIR")
            .status()
            .expect("cargo can be run");
        assert!(status.success(), "cuflow-{name} did not build");
        let library = target_folder.join(&target).join(format!("release/libcuflow_{name}.so"));
        println!("cargo::rustc-env=CUFLOW_{}_LIBRARY={}", name.to_uppercase(), library.display());
    }
}
