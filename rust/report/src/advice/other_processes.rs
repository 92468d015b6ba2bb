//! How findings name the other processes on a GPU, and what they say to do about them.

/// "pid 1234", and what kind of process it is if it only draws.
pub fn name(pid: i64, graphics: bool) -> String {
    format!("pid {pid}{}", if graphics { ", a graphics process such as a desktop or a renderer" } else { "" })
}

/// `graphics` says whether the largest of the other processes only draws. It is `None` if NVML does not list that.
pub fn fix(graphics: Option<bool>) -> &'static str {
    match graphics {
        Some(false) => {
            "Stop it if it is left over from an earlier job, or choose a free GPU with CUDA_VISIBLE_DEVICES."
        }
        Some(true) => "Close it, or have it draw on another GPU.",
        None => "Run nvidia-smi on the host, outside any container, to see whose it is.",
    }
}
