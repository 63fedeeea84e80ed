"""Builds the dashboards with Grafana's own SDK, and writes them into the chart."""

from pathlib import Path

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import common as styles
from grafana_foundation_sdk.models import dashboard as model

FOLDER = Path(__file__).resolve().parents[1] / "helm/halfstep/files/dashboards"
SOURCE = model.DataSourceRef(type_val="prometheus", uid="${datasource}")
ALL = 'job=~"$cluster"'
ONE = ALL + ', job_id=~"$job"'


def now(metric: str, labels: str = ONE, by: str = "job_id") -> str:
    """Without `instance`, so that a line goes on through a restart."""
    return f"max by ({by}) (halfstep_{metric}{{{labels}}})"


def rate(counter: str, labels: str = ONE, by: str = "job_id") -> str:
    return f"sum by ({by}) (rate(halfstep_{counter}_total{{{labels}}}[$__rate_interval]))"


def rise(counter: str, labels: str = ONE, by: str = "job_id") -> str:
    return rate(counter, labels, by).replace("rate(", "increase(")


def utilisation(labels: str) -> str:
    return f"{rate('operations', labels)} / {now('peak_flops', labels)}"


def query(expression: str, legend: str, number: int = 0) -> prometheus.Dataquery:
    return prometheus.Dataquery().expr(expression).legend_format(legend).ref_id("ABCDEFGH"[number])


def figure(title: str, unit: str, expression: str, legend: str = "") -> stat.Panel:
    panel = stat.Panel().title(title).unit(unit).datasource(SOURCE).span(4).height(3)
    panel.reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
    panel.color_mode(styles.BigValueColorMode.NONE).graph_mode(styles.BigValueGraphMode.NONE)
    if legend:
        panel.text_mode(styles.BigValueTextMode.NAME)
    return panel.with_target(query(expression, legend).instant())


def graph(title: str, unit: str, lines: dict[str, str], about: str = "") -> timeseries.Panel:
    panel = timeseries.Panel().title(title).description(about).unit(unit).datasource(SOURCE)
    panel.span(8).height(7).show_points(styles.VisibilityMode.NEVER)
    panel.legend(common.VizLegendOptions().show_legend(True))
    for number, (legend, expression) in enumerate(lines.items()):
        panel.with_target(query(expression, legend, number))
    return panel


def logarithmic(panel: timeseries.Panel, base: int) -> timeseries.Panel:
    scale = common.ScaleDistributionConfig().type(styles.ScaleDistribution.LOG).log(base)
    return panel.scale_distribution(scale)


def stacked(panel: timeseries.Panel) -> timeseries.Panel:
    return panel.stacking(common.StackingConfig().mode(styles.StackingMode.NORMAL)).fill_opacity(50)


def variable(name: str, label: str, values: str) -> dashboard.QueryVariable:
    chosen = dashboard.QueryVariable(name).label(label).datasource(SOURCE)
    return chosen.query(f"label_values({values})").refresh(
        model.VariableRefresh.ON_TIME_RANGE_CHANGED
    )


def page(uid: str, title: str) -> dashboard.Dashboard:
    other = dashboard.DashboardLink("Halfstep").type(model.DashboardLinkType.DASHBOARDS)
    return (
        dashboard.Dashboard(title)
        .uid(uid)
        .tags(["halfstep"])
        .time("now-1h", "now")
        .refresh("10s")
        .tooltip(model.DashboardCursorSync.CROSSHAIR)
        .link(other.tags(["halfstep"]).keep_time(True).include_vars(True))
        .with_variable(
            dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus")
        )
        .with_variable(variable("cluster", "Cluster", "halfstep_jobs, job"))
    )


def loss_scale() -> timeseries.Panel:
    overflows = rise("faults", ONE + ', cause="gradient_overflow"')
    lines = {
        "scale": now("loss_scale"),
        "least in 2 minutes": now("loss_scale_min"),
        "overflow": f"{now('loss_scale')} and {overflows} > 0",
    }
    panel = graph("Loss scale", "none", lines, "A red point marks gradients that overflowed.")
    marks: dict[str, object] = {
        "custom.drawStyle": "points",
        "custom.showPoints": "always",
        "custom.pointSize": 8,
        "color": {"mode": "fixed", "fixedColor": "red"},
    }
    panel.override_by_name("overflow", [model.DynamicConfigValue(*mark) for mark in marks.items()])
    return (
        logarithmic(panel, 2)
        .line_interpolation(styles.LineInterpolation.STEP_AFTER)
        .span(24)
        .height(9)
    )


def job() -> dashboard.Dashboard:
    def headroom(tensor: str) -> dict[str, str]:
        return {"{{segment}}": now("segment_headroom_log2", f'{ONE}, tensor="{tensor}"', "segment")}

    setbacks = ("rollbacks", "lost_workers", "stalls", "divergences", "checkpoint_failures")
    underflow = {
        "all": now("underflow_ratio"),
        "{{segment}}": now("segment_underflow_ratio", by="segment"),
    }
    shares = {"goodput": rate("applied_seconds"), "MFU": utilisation(ONE)}
    board = page("halfstep-job", "Halfstep: job")
    newest_first = model.VariableSort.NUMERICAL_DESC
    board.with_variable(
        variable("job", "Job", f"halfstep_job_state{{{ALL}}}, job_id").sort(newest_first)
    )
    for panel in (
        loss_scale(),
        figure("State", "none", now("job_state", by="job_name, state"), "{{job_name}}: {{state}}"),
        figure("Step", "none", now("step")),
        figure("Done", "percentunit", f"{now('step')} / {now('final_step')}"),
        figure("Workers", "none", now("generation_workers")),
        figure("Generation", "none", now("generation")),
        figure("Checkpoint age", "s", f"time() - {now('checkpoint_timestamp_seconds')}"),
        graph("Underflow", "percentunit", underflow, "Activation gradients flushed to zero."),
        graph("Activation headroom", "none", headroom("activation"), "Powers of two to overflow."),
        graph("Gradient headroom", "none", headroom("gradient"), "Powers of two to overflow."),
        graph("Loss", "none", {"training": now("loss"), "validation": now("validation_loss")}),
        logarithmic(graph("Gradient norm", "none", {"before clipping": now("gradient_norm")}), 10),
        graph("Learning rate", "sci", {"rate": now("learning_rate")}),
        stacked(graph("Verdicts", "ops", {"{{verdict}}": rate("attempts", by="verdict")})),
        graph("Faults", "none", {"{{cause}}": rise("faults", by="cause") + " > 0"}),
        graph("Setbacks", "none", {name.replace("_", " "): rise(name) for name in setbacks}),
        graph(
            "Tokens a second",
            "short",
            {"processed": rate("processed_tokens"), "predicted": rate("tokens")},
        ),
        graph(
            "Efficiency",
            "percentunit",
            shares,
            "The time in applied steps; and their share of peak FLOPS.",
        ),
        stacked(graph("Phases", "percentunit", {"{{phase}}": rate("phase_seconds", by="phase")})),
        stacked(
            graph(
                "Where the time goes", "percentunit", {"{{part}}": rate("job_seconds", by="part")}
            )
        ),
        graph("Loss spikes", "none", {"spikes": rise("spikes"), "diverging": now("diverging")}),
        graph(
            "Faulty workers",
            "none",
            {
                "miscalculations": rise("miscalculations"),
                "slow": now("slow_workers"),
                "frozen": rise("frozen_workers"),
            },
        ),
        graph("Shards", "none", {"copies": now("shard_copies"), "lost": rise("lost_shards")}),
    ):
        board.with_panel(panel)
    return board


def cluster() -> dashboard.Dashboard:
    lag = f"topk(10, {rate('straggler_seconds', ALL, 'worker')})"
    ages = f"time() - {now('checkpoint_timestamp_seconds', ALL)}"
    board = page("halfstep-cluster", "Halfstep: cluster")
    for panel in (
        stacked(graph("Workers", "none", {"{{state}}": now("workers", ALL, "state")})),
        stacked(
            graph(
                "Jobs",
                "none",
                {"{{state}}": f"count by (state) (halfstep_job_state{{{ALL}}})"},
                "With those that ended in the last day.",
            )
        ),
        graph("Longest wait in the queue", "s", {"wait": now("queue_wait_seconds", ALL, "job")}),
        graph("Workers wanted", "none", {"{{engine}}": now("workers_wanted", ALL, "engine")}),
        graph("Archive lag", "s", {"lag": now("archive_lag_seconds", ALL, "job")}),
        stacked(graph("Tokens a second", "short", {"{{job_id}}": rate("processed_tokens", ALL)})),
        graph("Goodput", "percentunit", {"{{job_id}}": rate("applied_seconds", ALL)}),
        graph("MFU", "percentunit", {"{{job_id}}": utilisation(ALL)}),
        logarithmic(
            graph("Least loss scale", "none", {"{{job_id}}": now("loss_scale_min", ALL)}), 2
        ),
        graph("Checkpoint age", "s", {"{{job_id}}": ages}),
        stacked(graph("Workers by job", "none", {"{{job_id}}": now("generation_workers", ALL)})),
        graph(
            "Stragglers", "percentunit", {"{{worker}}": lag}, "The time that others wait for it."
        ),
        graph("Device memory", "bytes", {"{{worker}}": now("worker_memory_bytes", ALL, "worker")}),
        graph("Reconnections", "none", {"{{worker}}": f"topk(10, {rise('joins', ALL, 'worker')})"}),
    ):
        board.with_panel(panel)
    return board


def render() -> dict[str, str]:
    encoder = JSONEncoder(sort_keys=True, indent=1)
    boards = {"job": job().build(), "cluster": cluster().build()}
    for board in boards.values():
        for number, panel in enumerate(board.panels or [], start=1):
            panel.id_val = number
    return {f"halfstep-{name}.json": encoder.encode(board) + "\n" for name, board in boards.items()}


if __name__ == "__main__":
    FOLDER.mkdir(parents=True, exist_ok=True)
    for file, text in render().items():
        (FOLDER / file).write_text(text)
