//! Decodes `co_linetable`, which maps instructions to lines.

/// Runs of instructions, in order: the index one past each run's end, and its line.
#[derive(Clone, Debug, Default)]
pub struct LineTable(Vec<(u32, i32)>);

impl LineTable {
    /// Python 3.10: pairs of a length in bytes and a change of line.
    pub fn from_pairs(table: &[u8], first_line: i32) -> Self {
        let (mut end, mut line) = (0, first_line);
        let runs = table.as_chunks::<2>().0.iter().map(|&[length, change]| {
            end += u32::from(length) / 2;
            // -128 marks instructions without a line, which keep the one before.
            if change != 0x80 {
                line += i32::from(change.cast_signed());
            }
            (end, line)
        });
        Self(runs.collect())
    }

    /// Python 3.11 and later: an entry starts at each byte whose top bit is set. That byte holds
    /// the entry's form and its length in instructions.
    pub fn from_locations(table: &[u8], first_line: i32) -> Self {
        let (mut end, mut line) = (0, first_line);
        let runs = table.chunk_by(|_, next| next & 0x80 == 0).map(|entry| {
            end += u32::from(entry[0] & 7) + 1;
            line += match entry[0] >> 3 & 15 {
                form @ 10..=12 => i32::from(form) - 10,
                13 | 14 => signed_varint(&entry[1..]),
                _ => 0,
            };
            (end, line)
        });
        Self(runs.collect())
    }

    pub fn line(&self, instruction: u32) -> Option<i32> {
        self.0.get(self.0.partition_point(|(end, _)| *end <= instruction)).map(|(_, line)| *line)
    }

    pub fn last_line(&self) -> Option<i32> {
        self.0.iter().map(|(_, line)| *line).max()
    }
}

/// Six bits a byte, lowest first, while bit 6 is set. The value's lowest bit is its sign.
fn signed_varint(bytes: &[u8]) -> i32 {
    let mut value = 0;
    for (index, byte) in bytes.iter().take(5).enumerate() {
        value |= i32::from(byte & 63) << (6 * index);
        if byte & 64 == 0 {
            break;
        }
    }
    if value & 1 == 1 { -(value >> 1) } else { value >> 1 }
}
