//! The header, and C programs that are built against it.

use std::path::Path;

const CRATE: &str = env!("CARGO_MANIFEST_DIR");

#[test]
fn the_header_is_what_the_source_generates() {
    let config = cbindgen::Config::from_file(Path::new(CRATE).join("cbindgen.toml")).unwrap();
    let builder = cbindgen::Builder::new().with_config(config);
    let mut generated = Vec::new();
    builder.with_src(Path::new(CRATE).join("src/lib.rs")).generate().unwrap().write(&mut generated);
    let header = Path::new(CRATE).join("include/tilewise.h");
    if std::env::var("INSTA_UPDATE").is_ok_and(|mode| mode == "always") {
        std::fs::write(&header, &generated).unwrap();
    }
    assert!(std::fs::read(header).unwrap() == generated, "run the tests with INSTA_UPDATE=always");
}

/// The flags for linking differ on other systems.
#[cfg(target_os = "linux")]
mod programs {
    use std::process::Command;

    use super::*;

    /// Builds a C file against one of the libraries, and returns what it prints.
    fn output_of(source: &str, library: &str, flags: &[&str]) -> String {
        // Cargo leaves the libraries beside this test.
        let library = std::env::current_exe().unwrap().with_file_name(library);
        let folder = tempfile::tempdir().unwrap();
        let program = folder.path().join("program");
        let mut compiler = Command::new("cc");
        compiler.current_dir(CRATE).args([
            "-std=c11",
            "-Wall",
            "-Wextra",
            "-Wpedantic",
            "-Werror",
            "-Iinclude",
        ]);
        compiler.args(flags).arg(source).arg(library).args([
            "-pthread",
            "-lm",
            "-ldl",
            "-Wl,--gc-sections",
            "-o",
        ]);
        assert!(compiler.arg(&program).status().unwrap().success());
        let output = Command::new(program).output().unwrap();
        let [stdout, stderr] =
            [output.stdout, output.stderr].map(|text| String::from_utf8(text).unwrap());
        assert!(output.status.success(), "{stdout}{stderr}");
        stdout
    }

    #[test]
    fn the_example_runs_on_either_library_and_under_address_sanitizer() {
        for (library, flags) in
            [("libtilewise_c.a", &[][..]), ("libtilewise_c.so", &["-fsanitize=address"])]
        {
            assert_eq!(
                output_of("examples/layer.c", library, flags),
                "running means: 1.00 1.50 2.00\n"
            );
        }
    }

    #[test]
    fn every_function_keeps_its_contract() {
        assert_eq!(
            output_of("tests/contract.c", "libtilewise_c.so", &["-fsanitize=address"]),
            "passed\n"
        );
    }
}
