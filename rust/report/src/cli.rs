//! The `lightning-memprof` command. Results go to stdout, and everything else to stderr.

use std::ffi::OsString;
use std::fs;
use std::io::{self, ErrorKind, Write};
use std::path::PathBuf;

use clap::{Args, Parser, Subcommand, ValueEnum};
use memprof_format::{Device, Rank};

use crate::model::{DeviceReport, RankReport, SourceText};
use crate::{Report, render};

const DONE: u8 = 0;
const BAD_USAGE_OR_NOTHING_READABLE: u8 = 2;
const MAX_WARNINGS: usize = 20;

/// Reports on the memory that a PyTorch Lightning job used.
///
/// Record a job with Trainer(profiler="memlab"), then give its log folder to a command.
#[derive(Parser)]
#[command(name = "lightning-memprof", version, max_term_width = 100)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Say which rank is the heaviest, and why
    Merge {
        #[command(flatten)]
        run: WhichRun,
        /// Account for all of one rank's memory instead: categories, modules, blocks, ledger and host
        #[arg(long, value_name = "N", conflicts_with = "format")]
        rank: Option<i32>,
        #[arg(long, value_enum, default_value_t = Format::Text, ignore_case = true)]
        format: Format,
        /// Write the report to this file instead of stdout
        #[arg(long, value_name = "FILE")]
        output: Option<PathBuf>,
    },
    /// List the recorded runs, newest first
    List {
        /// A log folder, or any folder above or inside one
        dir: PathBuf,
    },
    /// Show the source with what each line allocated and released
    Lines(WhichDevice),
    /// Say what keeps GPU memory busy: traffic by line, and copies and waits
    Traffic(WhichDevice),
}

#[derive(Args)]
struct WhichRun {
    /// A log folder, or any folder above or inside one
    dir: PathBuf,
    /// The run's id, or the start of it [default: the newest, preferring one with a fit]
    #[arg(long = "run", value_name = "ID")]
    id: Option<String>,
}

#[derive(Args)]
struct WhichDevice {
    #[command(flatten)]
    run: WhichRun,
    /// The rank to show [default: the heaviest]
    #[arg(long, value_name = "N")]
    rank: Option<i32>,
    /// cpu or cuda:N [default: the training device]
    #[arg(long, value_parser = parse_device)]
    device: Option<Device>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Format {
    Text,
    Json,
}

fn parse_device(name: &str) -> Result<Device, &'static str> {
    name.trim().to_lowercase().parse().map_err(|_| "expected cpu or cuda:N, such as cuda:0")
}

#[derive(Debug, thiserror::Error)]
enum Failure {
    #[error(transparent)]
    Report(#[from] crate::Error),
    #[error("run {run} has no rank {wanted}. It has {known}.")]
    NoRank { run: String, wanted: i32, known: String },
    #[error("rank {rank} recorded no {wanted}. It has: {known}.")]
    NoDevice { rank: Rank, wanted: String, known: String },
    #[error("cannot write {0}: {1}")]
    Output(String, io::Error),
}

/// Runs the command, and returns its exit code. The first argument is the program's name.
pub fn main(arguments: Vec<OsString>) -> u8 {
    let cli = match Cli::try_parse_from(arguments) {
        Ok(cli) => cli,
        Err(error) => {
            let _ = error.print();
            return if error.use_stderr() { BAD_USAGE_OR_NOTHING_READABLE } else { DONE };
        }
    };
    match run(cli.command) {
        Ok(()) => DONE,
        Err(failure) => {
            tell("error", &failure.to_string());
            BAD_USAGE_OR_NOTHING_READABLE
        }
    }
}

fn run(command: Command) -> Result<(), Failure> {
    match command {
        Command::Merge { run, rank, format, output } => {
            let report = load(&run)?;
            let text = match (rank, format) {
                (Some(_), _) => render::account(&report, pick_rank(&report, rank)?),
                (None, Format::Text) => render::overview(&report),
                (None, Format::Json) => render::json(&report),
            };
            deliver(&text, output)
        }
        Command::List { dir } => {
            let (runs, warnings) = crate::list(&dir)?;
            warn(&warnings);
            deliver(&render::list(&runs), None)
        }
        Command::Lines(which) => show_device(&which, render::lines),
        Command::Traffic(which) => show_device(&which, render::traffic),
    }
}

fn show_device(
    which: &WhichDevice,
    render: fn(&RankReport, &DeviceReport, &SourceText) -> String,
) -> Result<(), Failure> {
    let report = load(&which.run)?;
    let rank = pick_rank(&report, which.rank)?;
    let found = rank.devices.iter().find(|found| which.device.is_none_or(|wanted| wanted == found.device));
    let found = found.ok_or_else(|| Failure::NoDevice {
        rank: rank.rank,
        wanted: which.device.map_or("device".to_owned(), |device| device.to_string()),
        known: rank.devices.iter().map(|known| known.device.to_string()).collect::<Vec<_>>().join(", "),
    })?;
    deliver(&render(rank, found, &report.source), None)
}

fn load(run: &WhichRun) -> Result<Report, Failure> {
    let report = crate::merge(&run.dir, run.id.as_deref())?;
    warn(&report.warnings);
    Ok(report)
}

fn pick_rank(report: &Report, wanted: Option<i32>) -> Result<&RankReport, Failure> {
    let Some(wanted) = wanted else {
        return Ok(report.by_weight().first().map_or(&report.ranks[0], |(rank, _)| rank));
    };
    report.rank(Rank(wanted)).ok_or_else(|| Failure::NoRank {
        run: report.run.id.clone(),
        wanted,
        known: render::ranks(report.ranks.iter().map(|rank| rank.rank)),
    })
}

fn deliver(text: &str, output: Option<PathBuf>) -> Result<(), Failure> {
    if let Some(path) = output {
        return fs::write(&path, text).map_err(|error| Failure::Output(path.display().to_string(), error));
    }
    let mut stdout = io::stdout().lock();
    match stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => {
            Err(Failure::Output("to stdout".into(), error))
        }
        _ => Ok(()),
    }
}

fn warn(warnings: &[String]) {
    for warning in warnings.iter().take(MAX_WARNINGS) {
        tell("warning", warning);
    }
    if warnings.len() > MAX_WARNINGS {
        tell(
            "warning",
            &format!("and {} more; merge --format json has them all", warnings.len() - MAX_WARNINGS),
        );
    }
}

fn tell(level: &str, message: &str) {
    let lines: Vec<_> = message.lines().map(render::clean).collect();
    let _ = writeln!(io::stderr(), "{level}: {}", lines.join("\n  "));
}
