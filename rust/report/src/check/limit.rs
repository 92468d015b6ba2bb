//! Sizes and percentages as people type them. What has two readings is refused, or its reading is shown.

use std::fmt;

use memprof_format::Bytes;

use crate::words;

/// A bare number under this is far more likely to lack its unit than to be a count of bytes.
const LEAST_BARE_BYTES: f64 = 1_048_576.0;
const EXAMPLES: &str = "such as 12GiB, 12 GB, 1.5G or 80%";
/// The letter, and the names of the decimal and the binary unit.
const PREFIXES: [(&str, &str, &str); 4] =
    [("k", "kilo", "kibi"), ("m", "mega", "mebi"), ("g", "giga", "gibi"), ("t", "tera", "tebi")];

#[derive(Clone, Debug, PartialEq)]
pub enum Limit {
    /// With the number and the unit that it was read as.
    Size(Bytes, String),
    Percent(f64),
}

impl Limit {
    /// For a peak: a bare number counts bytes, and a percentage is of the device.
    pub fn of_peak(text: &str) -> Result<Self, String> {
        match split(text)? {
            (number, unit) if unit.is_empty() && number < LEAST_BARE_BYTES => {
                let share = if number <= 1.0 { (number * 100.0).round() } else { number.min(100.0) };
                Err(format!("give a unit, such as {number}GiB, {number}MiB or {share}%"))
            }
            (number, unit) => match Self::new(number, &unit)? {
                Self::Percent(share) if share > 100.0 => {
                    Err("a peak cannot be over 100% of its device".into())
                }
                limit => Ok(limit),
            },
        }
    }

    /// For a gap: a bare number is a percentage.
    pub fn of_gap(text: &str) -> Result<Self, String> {
        let (number, unit) = split(text)?;
        Self::new(number, if unit.is_empty() { "%" } else { &unit })
    }

    /// Whether `word` could be the unit of the number before it.
    pub fn is_unit(word: &str) -> bool {
        !word.is_empty() && Self::new(1.0, &word.to_lowercase()).is_ok()
    }

    /// `whole` is what a percentage is of.
    pub fn bytes(&self, whole: Option<Bytes>) -> Option<Bytes> {
        match self {
            Self::Size(bytes, _) => Some(*bytes),
            Self::Percent(share) => whole.map(|whole| whole_bytes(whole.0 as f64 * share / 100.0)),
        }
    }

    fn new(number: f64, unit: &str) -> Result<Self, String> {
        if ["%", "％", "percent"].contains(&unit) {
            return Ok(Self::Percent(number));
        }
        let (scale, name) =
            scale(unit).ok_or_else(|| format!("{unit:?} is not a unit: expected a limit {EXAMPLES}"))?;
        Ok(Self::Size(whole_bytes(number * scale), format!("{number} {name}")))
    }
}

impl fmt::Display for Limit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Size(bytes, read) if read.ends_with(" B") => f.write_str(&words::count(bytes.0, "byte")),
            Self::Size(bytes, read) => write!(f, "{read} ({})", words::count(bytes.0, "byte")),
            Self::Percent(share) => write!(f, "{share}%"),
        }
    }
}

/// Rounds down, but not for the error of a binary fraction: 8.2 GB is 8,200,000,000 bytes.
#[allow(clippy::cast_possible_truncation, reason = "the cast saturates")]
fn whole_bytes(size: f64) -> Bytes {
    Bytes((size * (1.0 + 4.0 * f64::EPSILON)) as i64)
}

/// A lone letter is binary, as it is for Slurm, Docker and `du`.
fn scale(unit: &str) -> Option<(f64, String)> {
    let stem = ["bytes", "byte", "b"].iter().find_map(|ending| unit.strip_suffix(ending));
    if stem.unwrap_or(unit).is_empty() {
        return Some((1.0, "B".to_owned()));
    }
    PREFIXES.into_iter().zip(1..).find_map(|((letter, decimal, binary), power)| {
        let capital = letter.to_uppercase();
        if stem == Some(letter) || stem == Some(decimal) {
            return Some((1000_f64.powi(power), format!("{capital}B")));
        }
        let is_binary =
            unit == letter || stem == Some(binary) || stem.unwrap_or(unit) == format!("{letter}i");
        is_binary.then(|| (1024_f64.powi(power), format!("{capital}iB")))
    })
}

/// The number, and the unit in lower case.
fn split(text: &str) -> Result<(f64, String), String> {
    let ignored = |character: char| character.is_whitespace() || "_'\"\u{feff}".contains(character);
    let groups: Vec<_> = text.split(ignored).filter(|group| !group.is_empty()).collect();
    let is_digit = |character: char| character.is_ascii_digit();
    let digits_of = |group: &str| group.chars().take_while(|each| is_digit(*each)).count();
    // Only thousands are set apart.
    let mut pairs = groups.iter().zip(groups.iter().skip(1));
    if let Some((left, right)) =
        pairs.find(|(left, right)| left.ends_with(is_digit) && ![0, 3].contains(&digits_of(right)))
    {
        return Err(format!("that is two numbers: write {left}{right} or {left}.{right}"));
    }
    let text = text.replace(ignored, "").to_lowercase();
    let end = text.rfind(|character: char| character.is_ascii_digit()).map_or(0, |last| last + 1);
    let (digits, unit) = text.split_at(end);
    let number = without_commas(digits)?.parse().ok().filter(|number: &f64| number.is_finite());
    match number {
        Some(number) if number.is_sign_negative() => Err("a limit cannot be negative".into()),
        Some(number) => Ok((number, unit.trim_start_matches('.').to_owned())),
        None => Err(format!("expected a limit {EXAMPLES}")),
    }
}

fn without_commas(digits: &str) -> Result<String, String> {
    let groups: Vec<_> = digits.split('.').next().unwrap_or_default().split(',').collect();
    let grouped = groups[1..].iter().all(|group| group.len() == 3) && groups[0] != "0";
    let (thousands, fraction) = (digits.replace(',', ""), digits.replace(',', "."));
    match (groups.len(), grouped) {
        (2, true) if !digits.contains('.') => {
            Err(format!("{digits} has two readings: write {thousands} or {fraction}"))
        }
        (2.., true) => Ok(thousands),
        _ => Ok(fraction),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GIB: i64 = 1 << 30;

    #[test]
    fn sizes_are_read_as_people_type_them() {
        for (texts, bytes) in [
            (
                &["12GiB", "12 gib", "12G", "12g", "12Gi", " 12\u{a0}GiB\r\n", "'12GiB'", "12 gibibytes"][..],
                12 * GIB,
            ),
            (
                &["12GB", "12 gb", "12Gb", "12 GBytes", "12 gigabyte", "1.2e10", "12,000,000,000"],
                12_000_000_000,
            ),
            (&["12_000MB", "12 000 MB", "12,000.0 MB", "+12.GB", "0,012TB"], 12_000_000_000),
            (&["1.5G", "1,5G", "1536M", "1,50 GiB", "1572864k"], 3 * GIB / 2),
            (&["8.2GB"], 8_200_000_000),
            (&["512B", "512 bytes", ".5KiB"], 512),
            (&["80%", "80 %", "80.0 percent"], 8 * GIB),
        ] {
            for text in texts {
                let read = Limit::of_peak(text).map(|limit| limit.bytes(Some(Bytes(10 * GIB))));
                assert_eq!(read, Ok(Some(Bytes(bytes))), "{text}");
            }
        }
    }

    #[test]
    fn what_is_unclear_is_refused_with_its_cause() {
        for (text, cause) in [
            ("12", "12GiB"),
            ("0.8", "or 80%"),
            ("1,500MB", "1500 or 1.500"),
            ("1 5G", "15G or 1.5G"),
            ("-1GiB", "negative"),
            ("120%", "over 100%"),
            ("12 gigs of it", "not a unit"),
            ("1.2.3G", "such as"),
            ("1,2,3G", "such as"),
            ("1e999G", "such as"),
            ("nan", "such as"),
            ("GiB", "such as"),
            ("", "such as"),
        ] {
            assert!(Limit::of_peak(text).is_err_and(|error| error.contains(cause)), "{text}");
        }
    }

    #[test]
    fn the_reading_is_spelled_out() {
        assert_eq!(Limit::of_peak("12 gb").unwrap().to_string(), "12 GB (12,000,000,000 bytes)");
        assert_eq!(Limit::of_peak("1.5g").unwrap().to_string(), "1.5 GiB (1,610,612,736 bytes)");
        assert_eq!(Limit::of_gap("5").unwrap().to_string(), "5%");
    }
}
