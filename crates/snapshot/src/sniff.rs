//! Detects a file's format from its first bytes. It also recognizes the kinds of file that people
//! mistake for snapshots.

use memchr::memmem;

use crate::Error;

/// How many bytes [`format`] needs.
pub const LEN: u64 = 512;

/// The pickled magic number at the start of files from `torch.save`, before it used zip files.
const LEGACY_CHECKPOINT: &[u8] = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";

pub enum Format {
    Pickle,
    Json,
    Html,
}

/// The format, and the length of the byte-order mark to skip.
pub fn format(start: &[u8]) -> Result<(Format, usize), Error> {
    let has = |needle: &[u8]| memmem::find(start, needle).is_some();
    let other = |what| Err(Error::Other(what));
    match start {
        [] => Err(Error::Empty),
        [_, _, _, _, 0, 0, 0, 0, b'{', ..] => Err(Error::Checkpoint("safetensors")),
        [b'G', b'G', b'U', b'F', ..] => Err(Error::Checkpoint("GGUF")),
        [b'P', b'K', 3, 4, ..] if has(b".pkl") => Err(Error::Checkpoint("written by torch.save")),
        [b'P', b'K', 3, 4, ..] => {
            other("a zip archive that is cut off, or is in a pipe or in another archive")
        }
        [0xfd, b'7', b'z', b'X', b'Z', ..] => other("compressed with xz; unpack it first"),
        [b'B', b'Z', b'h', ..] => other("compressed with bzip2; unpack it first"),
        [0xff, 0xfe, ..] | [0xfe, 0xff, ..] => other("text in UTF-16; save it as UTF-8"),
        _ if start.get(257..262) == Some(b"ustar") => {
            other("a tar archive in a pipe or in another archive; save it as a file")
        }
        _ if start.starts_with(b"version https://git-lfs") => {
            other("a Git LFS pointer; fetch the file itself with `git lfs pull`")
        }
        [0x80, ..] if has(LEGACY_CHECKPOINT) => Err(Error::Checkpoint("written by torch.save")),
        [0x80] | [0x80, 2..=5, ..] => Ok((Format::Pickle, 0)),
        [b'(', b'd' | b'l', b'p', ..] | [b'}' | b']', b'q', ..] => {
            other("a pickle of protocol 0 or 1; write it again with protocol 2 or later")
        }
        _ => {
            let text = start.strip_prefix(b"\xef\xbb\xbf").unwrap_or(start);
            let skip = start.len() - text.len();
            match text.trim_ascii_start().first() {
                Some(b'{' | b'[') => Ok((Format::Json, skip)),
                Some(b'<') => Ok((Format::Html, skip)),
                _ => Err(Error::Unknown),
            }
        }
    }
}
