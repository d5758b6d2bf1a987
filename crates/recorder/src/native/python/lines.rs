//! `co_linetable`. Each function gives an instruction's line as an offset from `co_firstlineno`.

/// Python 3.10: pairs of a length in bytes and a signed change of line, where -128 means no line.
pub fn offset_in_pairs(table: &[u8], instruction: usize) -> Option<i64> {
    let (mut end, mut line) = (0, 0);
    for pair in table.chunks_exact(2) {
        let change = Some(pair[1] as i8).filter(|&change| change != i8::MIN);
        end += usize::from(pair[0]);
        line += i64::from(change.unwrap_or(0));
        if instruction < end / 2 {
            return change.map(|_| line);
        }
    }
    None
}

/// Python 3.11 on: entries whose first byte is `1fffflll`, for a form and a count of instructions
/// less one. Their other bytes have the top bit clear.
pub fn offset_in_locations(table: &[u8], instruction: usize) -> Option<i64> {
    let (mut end, mut line) = (0, 0);
    for entry in table.chunk_by(|_, next| next & 0x80 == 0) {
        let form = entry[0] >> 3 & 15;
        end += usize::from(entry[0] & 7) + 1;
        line += match form {
            10..=12 => i64::from(form - 10),
            13 | 14 => signed_varint(&entry[1..]),
            _ => 0,
        };
        if instruction < end {
            return (form != 15).then_some(line);
        }
    }
    None
}

/// Six bits a byte, lowest first, with bit 6 set on all but the last. The lowest bit is the sign.
fn signed_varint(bytes: &[u8]) -> i64 {
    let len = bytes.iter().take(6).position(|byte| byte & 64 == 0).map_or(0, |last| last + 1);
    let value = bytes[..len].iter().rfold(0, |value, byte| value << 6 | i64::from(byte & 63));
    if value & 1 == 1 { -(value >> 1) } else { value >> 1 }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pairs_give_lines_and_gaps() {
        let table = [4, 1, 2, 0x80, 0, 127, 2, 3, 2, 0xfe];
        let lines = [0, 1, 2, 3, 4, 5].map(|index| offset_in_pairs(&table, index));
        assert_eq!(lines, [Some(1), Some(1), None, Some(131), Some(129), None]);
    }

    #[test]
    fn locations_give_lines_and_gaps() {
        // Two instructions on the same line; one a line on; one 100 on; one with none; one 2 back.
        let table = [0x81, 0, 0xd8, 4, 9, 0xf0, 0x48, 3, 0, 1, 1, 0xf8, 0xe8, 5];
        let lines = [0, 1, 2, 3, 4, 5, 6].map(|index| offset_in_locations(&table, index));
        assert_eq!(lines, [Some(0), Some(0), Some(1), Some(101), None, Some(99), None]);
    }
}
