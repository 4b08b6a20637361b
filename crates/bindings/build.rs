//! Link settings that have to hold wherever the module is built, a phone included.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    // Android 15 may use pages of 16 KiB, and refuses a library that is aligned to less.
    if std::env::var("CARGO_CFG_TARGET_OS").is_ok_and(|system| system == "android") {
        println!("cargo::rustc-link-arg=-Wl,-z,max-page-size=16384");
    }
}
