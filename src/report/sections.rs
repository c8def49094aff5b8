//! The page's sections of text, charts and tables.

use std::collections::BTreeMap;

use anyhow::Result;
use gantrain_fit::FitFile;
use gantrain_host::size::{MIB, Size, duration};
use gantrain_train::{RunStatus, ScoreSeries};

use super::chart::{Chart, Point};
use super::history::RunHistory;
use super::html::{element, note, table};

pub fn overview(status: &RunStatus, history: &RunHistory, record: &FitFile) -> String {
    let facts = [
        ("State", status.state.to_owned()),
        ("Steps", status.step.to_string()),
        ("Images seen", status.images.to_string()),
        ("Training time", duration(history.seconds)),
        ("Device", record.device.clone()),
        ("Recoveries", history.recoveries.len().to_string()),
    ];
    format!(
        "<dl>{}</dl>",
        facts
            .map(|(name, value)| format!(
                "<div>{}{}</div>",
                element("dt", name),
                element("dd", &value)
            ))
            .concat()
    )
}

/// How the run differs from its config.
pub fn fidelity(status: &RunStatus, history: &RunHistory) -> String {
    let mut differences =
        Vec::from_iter(status.deviations.iter().map(|deviation| match deviation.remedy {
            Some(_) => format!("To fit in memory: {deviation}."),
            None => format!("It went on although {deviation}."),
        }));
    differences.extend(history.is_synthetic.then(|| {
        "It trained on random images, so its weights and pictures mean nothing.".to_owned()
    }));
    let differs = !differences.is_empty();
    if let Some(first) = history.skipped_images.first() {
        differences.push(format!(
            "Images that could not be decoded gave way to others: {}, such as {first}.",
            history.skipped_images.len()
        ));
    }
    if status.state != "finished" {
        let share = status.progress.map(|share| format!(", {:.1}% of its schedule", 100.0 * share));
        let cause = status
            .cause
            .as_ref()
            .map(|cause| format!(" It {}: {}.", status.state, cause.trim_end_matches('.')));
        differences.push(format!(
            "It is not finished: it has taken {} steps{}.{}",
            status.step,
            share.unwrap_or_default(),
            cause.unwrap_or_default()
        ));
    }
    let (verdict, detail) = match (differs, history.recoveries.is_empty()) {
        (true, _) => ("This run is not the experiment in its config.", ""),
        (false, true) => ("This run is the experiment in its config.", ""),
        (false, false) => (
            "This run is the experiment in its config.",
            " Fitting it in memory changed only how the steps were computed, so results differ by rounding alone.",
        ),
    };
    let list = String::from_iter(differences.iter().map(|difference| element("li", difference)));
    let list = if list.is_empty() { list } else { format!("<ul>{list}</ul>") };
    format!(
        "<section class=\"verdict{}\"><p>{}{detail}</p>{list}</section>",
        if differs { " differs" } else { "" },
        element("strong", verdict)
    )
}

pub fn losses(history: &RunHistory) -> Result<String> {
    let method = match history.lines_in_a_point {
        _ if history.losses.is_empty() => "No step has been logged.".to_owned(),
        1 => "By step.".to_owned(),
        lines => format!("By step. Each point is the mean of {lines} logged steps."),
    };
    Ok(format!("<h2>Losses</h2>\n{}{}", note(&method), charts(&history.losses)?))
}

/// Where a branch comes from.
pub fn parent(status: &RunStatus) -> String {
    status.parent.as_ref().map_or(String::new(), |parent| {
        let list = String::from_iter(parent.differences().iter().map(|line| element("li", line)));
        format!(
            "<h2>Parent</h2>\n{}<ul>{list}</ul>",
            element("p", &format!("This run branched from {parent}."))
        )
    })
}

pub fn scores(all: &[ScoreSeries]) -> Result<String> {
    if all.is_empty() {
        return Ok(String::new());
    }
    let name = |series: &ScoreSeries| series.metric.to_string().to_uppercase();
    let curves = all.iter().filter(|series| series.by_step.len() > 1).map(|series| {
        let points = series.by_step.iter().map(|(&step, &score)| (step as f64, score));
        let better = if series.is_higher_better() { "higher" } else { "lower" };
        (format!("{} ({better} is better): {}", name(series), series.method), points.collect())
    });
    let rows = all.iter().flat_map(|series| {
        series.by_step.iter().map(|(step, &score)| {
            [name(series), step.to_string(), series.metric.show(score), series.method.clone()]
        })
    });
    let caution = all.iter().any(|series| series.line.standard_inception == Some(false)).then(|| {
        note("Other Inception weights than the standard file were used, so their scores may not be comparable with published figures.")
    });
    Ok(format!(
        "<h2>Evaluation</h2>\n{}{}{}",
        caution.unwrap_or_default(),
        charts(&curves.collect())?,
        table(&["Metric", "Step", "Score", "Method"], rows)
    ))
}

pub fn memory(RunHistory { peaks, limits, recoveries, .. }: &RunHistory) -> Result<String> {
    if limits.is_empty() {
        return Ok(String::new());
    }
    let marks = Vec::from_iter(
        recoveries.iter().map(|recovery| (recovery.step as f64, recovery.limit_bytes as f64)),
    );
    let [points, limit, marks] = [peaks, limits, &marks].map(|points| {
        Vec::from_iter(points.iter().map(|&(step, bytes)| (step, bytes / MIB as f64)))
    });
    let caption = "MiB by step. The solid line is the peak of the logged steps, the dashed one is the limit, and each triangle is a recovery.";
    let rows = (1..).zip(recoveries).map(|(number, recovery)| {
        let verdict = if recovery.is_exact { "" } else { " (the run is no longer exact)" };
        [
            format!("{number}"),
            recovery.step.to_string(),
            recovery.place.clone(),
            recovery.cause.clone(),
            format!("{}{verdict}", recovery.change),
        ]
    });
    let figure = Chart { caption, lines: &[points], limit: &limit, marks: &marks }.figure()?;
    Ok(format!(
        "<h2>Memory</h2>\n{figure}{}",
        table(&["Recovery", "Step", "Where", "Cause", "Change"], rows)
    ))
}

pub fn plan(record: &FitFile) -> String {
    let rows = record.passes.iter().map(|pass| {
        [
            pass.stage.clone(),
            pass.name.clone(),
            pass.batch_size.to_string(),
            Size(pass.peak_bytes).to_string(),
            pass.plan().to_string(),
        ]
    });
    let about = note(
        "How each pass is computed, from fit.toml. Another run can start from these plans with --fit.",
    );
    format!("<h2>Plan</h2>\n{about}{}", table(&["Stage", "Pass", "Batch", "Peak", "Plan"], rows))
}

fn charts(series: &BTreeMap<String, Vec<Point>>) -> Result<String> {
    let figures = series.iter().map(|(caption, points)| {
        Chart { caption, lines: std::slice::from_ref(points), ..Chart::default() }.figure()
    });
    Ok(format!("<div class=\"grid\">{}</div>\n", figures.collect::<Result<String>>()?))
}
