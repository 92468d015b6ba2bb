//! What the user types to change a setting, in each framework.

use memprof_format::Framework;

use crate::plan::job::Job;

pub fn batch(job: &Job, size: i64, trains: bool) -> String {
    match (job.stage.framework, trains) {
        (Framework::Transformers, true) => {
            format!("TrainingArguments(..., per_device_train_batch_size={size})")
        }
        (Framework::Transformers, false) => {
            format!("TrainingArguments(..., per_device_eval_batch_size={size})")
        }
        (_, true) => format!("# For training\nDataLoader(..., batch_size={size})"),
        (_, false) => format!("# For evaluation\nDataLoader(..., batch_size={size})"),
    }
}

pub fn accumulation(job: &Job, batches: i64) -> String {
    let backward = match job.stage.framework {
        Framework::Lightning => return format!("Trainer(..., accumulate_grad_batches={batches})"),
        Framework::Transformers => {
            return format!("TrainingArguments(..., gradient_accumulation_steps={batches})");
        }
        Framework::Fabric => format!("fabric.backward(loss / {batches})"),
        Framework::Script => format!("(loss / {batches}).backward()"),
    };
    format!("{backward}\nif (step + 1) % {batches} == 0:\n    optimizer.step()\n    optimizer.zero_grad()")
}

/// `name` is a mixed precision, as Lightning spells it.
pub fn precision(job: &Job, name: &str) -> String {
    match job.stage.framework {
        Framework::Transformers if name.starts_with("bf16") => "TrainingArguments(..., bf16=True)".to_owned(),
        Framework::Transformers => "TrainingArguments(..., fp16=True)".to_owned(),
        Framework::Fabric => format!("Fabric(..., precision=\"{name}\")"),
        Framework::Lightning | Framework::Script => format!("Trainer(..., precision=\"{name}\")"),
    }
}

pub fn optimizer(job: &Job, class: &str, argument: &str) -> String {
    if job.stage.framework != Framework::Transformers {
        format!("torch.optim.{class}(..., {argument})")
    } else if (class, argument) == ("AdamW", "fused=True") {
        "TrainingArguments(..., optim=\"adamw_torch_fused\")".to_owned()
    } else {
        format!("Trainer(..., optimizers=(torch.optim.{class}(..., {argument}), None))")
    }
}

pub fn bucket_views(job: &Job) -> Result<String, String> {
    let strategy = |package, class| {
        job.spelled_for_its_package(&format!(
            "from lightning.{package}.strategies import DDPStrategy\n{class}(..., strategy=DDPStrategy(gradient_as_bucket_view=True))"
        ))
    };
    match job.stage.framework {
        Framework::Lightning => Ok(strategy("pytorch", "Trainer")),
        Framework::Fabric => Ok(strategy("fabric", "Fabric")),
        Framework::Script => Ok("DistributedDataParallel(..., gradient_as_bucket_view=True)".to_owned()),
        Framework::Transformers => Err("Hugging Face's Trainer has no argument for that".to_owned()),
    }
}
