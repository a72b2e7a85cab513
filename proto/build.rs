fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=perfetto.proto");
    Ok(prost_build::compile_fds(protox::compile(["perfetto.proto"], ["."])?)?)
}
