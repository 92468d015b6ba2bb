//! The syntax of `PYTORCH_CUDA_ALLOC_CONF`.

use memprof_allocator::{Settings, SettingsError};
use proptest::prelude::*;

fn parse(text: &str) -> Settings {
    text.parse().unwrap()
}

fn error(text: &str) -> String {
    text.parse::<Settings>().unwrap_err().to_string()
}

#[test]
fn every_setting_is_read_with_spaces_anywhere() {
    let text = "expandable_segments: True, max_split_size_mb :64,max_non_split_rounding_mb:40,\n\
                garbage_collection_threshold:.5,roundup_power2_divisions:4,large_segment_size_mb:32, \
                per_process_memory_fraction:0.9,";
    let expected = Settings {
        expandable_segments: true,
        max_split_size_mb: Some(64),
        max_non_split_rounding_mb: Some(40),
        large_segment_size_mb: Some(32),
        roundup_power2_divisions: [4; 16],
        garbage_collection_threshold: Some(0.5),
        per_process_memory_fraction: Some(0.9),
    };
    assert_eq!(parse(text), expected);
}

#[test]
fn what_moves_no_block_leaves_the_defaults() {
    for text in [
        "",
        " ",
        "backend:native,pinned_use_cuda_host_register:True,pinned_num_register_threads:8",
        "expandable_segments_reserve_by_class:[a:0.5,b:40G],release_lock_on_cudamalloc:True",
        "expandable_segments:True,expandable_segments:False",
    ] {
        assert_eq!(parse(text), Settings::default(), "{text}");
    }
}

#[test]
fn a_unit_after_a_size_is_overlooked() {
    assert_eq!(parse("max_split_size_mb:128MB").max_split_size_mb, Some(128));
}

#[test]
fn a_list_of_divisions_covers_the_sizes_below_its_first_entry_and_skips_its_gaps() {
    let settings = parse("roundup_power2_divisions:[4:1, 8:2, 32:4, >:8],max_split_size_mb:20");
    assert_eq!(settings.roundup_power2_divisions, [1, 1, 1, 2, 0, 4, 8, 8, 8, 8, 8, 8, 8, 8, 8, 8]);
    assert_eq!(parse("roundup_power2_divisions:[1048576:2,>:8]").roundup_power2_divisions, [2; 16]);
}

#[test]
fn the_large_segment_bounds_the_split_size_wherever_it_stands() {
    assert_eq!(parse("max_split_size_mb:12,large_segment_size_mb:12").max_split_size_mb, Some(12));
    assert!(error("max_split_size_mb:24,large_segment_size_mb:32").contains("32 or more"));
}

#[test]
fn an_error_names_its_cause() {
    assert_eq!("backend:cudaMallocAsync".parse::<Settings>(), Err(SettingsError::CudaMallocAsync));
    for (text, cause) in [
        ("expandable_segments:true", "True or False, with the capital letter, not `true`"),
        ("expandable_segments", "`expandable_segments` is not of the form key:value"),
        ("expandable_segment:True", "no setting `expandable_segment`"),
        ("max_split_size_mb:19", "20 or more, not `19`"),
        ("max_split_size_mb:", "a whole number of MiB"),
        ("large_segment_size_mb:10", "11 or more"),
        ("garbage_collection_threshold:1", "above 0 and below 1"),
        ("garbage_collection_threshold:nan", "above 0 and below 1"),
        ("per_process_memory_fraction:80", "from 0 to 1"),
        ("roundup_power2_divisions:3", "a power of two"),
        ("roundup_power2_divisions:[3:2]", "a power of two"),
        ("roundup_power2_divisions:[4:2", "not `[4:2`"),
        ("backend:other", "native or cudaMallocAsync"),
    ] {
        assert!(error(text).contains(cause), "{text}: {}", error(text));
    }
}

proptest! {
    #[test]
    fn no_text_panics(text in r"(roundup_power2_divisions:|max_split_size_mb:|[\[\]:,> é]|[0-9]{1,21}|32768){0,12}") {
        let _ = text.parse::<Settings>();
    }
}

#[test]
fn a_share_of_the_card_below_one_is_a_cap() {
    let cap = |text: &str| text.parse::<Settings>().unwrap().cap(1001);
    assert_eq!(cap("per_process_memory_fraction:0.5"), Some(500));
    assert_eq!((cap("per_process_memory_fraction:1.0"), cap("")), (None, None));
}
