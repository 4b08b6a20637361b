//! Recognizing Android, including from a Linux build that runs under proot.

use std::path::Path;

pub(crate) fn is_android() -> bool {
    cfg!(target_os = "android")
        || shows_android(Path::new("/"), |name| std::env::var_os(name).is_some())
}

/// A proot guest may clear the environment or hide `/system`, so any one sign is enough.
fn shows_android(root: &Path, is_set: impl Fn(&str) -> bool) -> bool {
    let kernel = std::fs::read_to_string(root.join("proc/version")).unwrap_or_default();
    ["ANDROID_ROOT", "ANDROID_DATA", "TERMUX_VERSION"].into_iter().any(is_set)
        || ["system/bin/linker64", "dev/__properties__"].iter().any(|path| root.join(path).exists())
        || ["android", "proot"].iter().any(|word| kernel.to_lowercase().contains(word))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_one_sign_is_enough() {
        let with_file = |path: &str, text: &str| {
            let root = tempfile::tempdir().unwrap();
            let path = root.path().join(path);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, text).unwrap();
            root
        };
        let desktop = with_file("proc/version", "Linux version 6.12.0-amd64");
        assert!(!shows_android(desktop.path(), |_| false));
        assert!(shows_android(desktop.path(), |name| name == "TERMUX_VERSION"));
        for root in [
            with_file("proc/version", "Linux version 6.1.75-android14-11"),
            with_file("proc/version", "Linux version 6.2.1-PRoot-Distro"),
            with_file("system/bin/linker64", ""),
        ] {
            assert!(shows_android(root.path(), |_| false));
        }
    }
}
