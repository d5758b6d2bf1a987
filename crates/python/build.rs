//! Compiles the simulated GPU, which goes into the wheel beside the extension module.
//!
//! Cargo cannot make one library's build depend on another's shared object. That crate has no
//! dependencies, so one call of the compiler does it.

use std::env;
use std::error::Error;
use std::path::PathBuf;
use std::process::Command;

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=../simgpu/src");
    let library = PathBuf::from(env::var("OUT_DIR")?).join("libsimgpu.so");
    if env::var("CARGO_CFG_TARGET_OS")? != "linux" {
        // The wheel lists the file on every system.
        return Ok(std::fs::write(library, [])?);
    }
    let mut rustc = Command::new(env::var("RUSTC")?);
    rustc.args([
        "../simgpu/src/lib.rs",
        "--crate-name=simgpu",
        "--crate-type=cdylib",
        "--edition=2024",
    ]);
    rustc.args(["-Copt-level=2", "-Cpanic=abort", "-Clto", "-Cstrip=debuginfo"]);
    // Under this name it is the driver, to whatever asks for that.
    rustc.args(["-Clink-arg=-Wl,-soname,libcuda.so.1", "--target", &env::var("TARGET")?]);
    rustc.args(env::var("RUSTC_LINKER").map(|linker| format!("-Clinker={linker}")));
    if !rustc.arg("-o").arg(library).status()?.success() {
        return Err("the simulated GPU did not compile".into());
    }
    Ok(())
}
