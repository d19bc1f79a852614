import json
import re
import shutil
import tracemalloc
from html.parser import HTMLParser

import pytest

import raytrain_jobs
from raytrain_jobs import InputError
from raytrain_jobs.cli import main
from raytrain_jobs.reports.charts import Series, chart
from raytrain_jobs.reports.run_reader import RunReader
from raytrain_jobs.storage.folder import RunFolder
from raytrain_jobs.storage.history import History
from tests.support import before_step, status, train_until, write

HOSTILE = "<script>alert('x')&amp;"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.texts.append(text.strip())

    def count(self, tag, **attributes):
        return sum(name == tag and attributes.items() <= found.items() for name, found in self.tags)


def charts_with(colour, path):
    """How many charts draw a line in this colour."""
    found = 0
    for svg in re.findall(r"(?s)<svg.*?</svg>", path.read_text()):
        numbers = re.findall(rf"\.color-(\d+)[^{{]*{{stroke:{colour}", svg)
        found += any(re.search(rf'color-{number}"><title>[^<]*</title><path d="M', svg) for number in numbers)
    return found


@pytest.mark.parametrize(
    ("name", "headline", "shown"),
    [
        ("segmentation", "miou", "Per cent of each true class"),
        ("counting", "mae", "predicted count"),
        ("rendering", "psnr", "Worst samples"),
    ],
)
def test_each_run_ends_with_a_self_contained_page(trained, name, headline, shown):
    page = Page(trained(name) / "report.html")
    assert f"{status(trained(name))['best']['metrics'][headline]:.4g}" in page.texts
    assert all(
        any(part in text for text in page.texts) for part in (shown, "samples/s", "data wait", "micro_batch_size")
    )
    links = [value for _, attributes in page.tags for key, value in attributes.items() if key in ("src", "href")]
    assert len(links) >= 4
    assert all(link.startswith("data:image/jpeg") for link in links)


def test_names_stay_text_and_restarts_are_marked(tiny_job, tiny_data, tmp_path):
    data = shutil.copytree(tiny_data("segmentation"), tmp_path / "data")
    for folder in ("images", "masks"):
        (data / folder / "val/val-000.png").rename(data / folder / f"val/{HOSTILE}.png")
    job = tiny_job("segmentation") | {"name": HOSTILE}
    job["data"] |= {"root": str(data), "classes": [HOSTILE, "b", "c", "d"]}
    train_until(3, job, "run.log_every=1")
    result = raytrain_jobs.train(job, "run.log_every=1")
    page, compared = (
        Page(result.report),
        Page(raytrain_jobs.report(result.run, result.run, out=tmp_path / "two.html").out),
    )
    assert (page.count("script"), compared.count("script")) == (0, 0)
    assert page.texts.count(HOSTILE) >= 6
    assert charts_with("#dc2626", result.report) >= 3
    assert any("restarts, from step 3" in text for text in page.texts)


def test_a_comparison_shows_only_the_settings_that_differ(toy_job, tmp_path):
    runs = [raytrain_jobs.train(toy_job, f"name=at {rate}", f"optimizer.lr={rate}").run for rate in (0.01, 0.03)]
    page = Page(raytrain_jobs.report(*runs, out=tmp_path / "page.html").out)
    assert [text for text in page.texts if re.fullmatch(r"[a-z]+\.[a-z_.]+", text)] == ["optimizer.lr"]
    assert charts_with("#2563eb", tmp_path / "page.html") == charts_with("#ea580c", tmp_path / "page.html") > 3
    with pytest.raises(InputError, match="is not an earlier report"):
        raytrain_jobs.report(*runs, out=write(tmp_path / "mine.html", "<p>mine"))


def test_a_chart_places_its_points_in_proportion_and_leaves_out_what_is_not_finite():
    drawn = chart("t", [Series([(0, 1), (10, 3), (15, float("nan")), (20, 2)])])
    line = re.search(r'd="([^"]*)" class="line reactive', drawn)[1]
    x0, y0, x1, y1, x2, y2 = map(float, re.findall(r"[\d.]+", line))
    assert (x1, y2) == pytest.approx(((x0 + x2) / 2, (y0 + y1) / 2), abs=0.1)
    assert y1 < y0
    assert all(chart("t", [Series([(1, value)])]) for value in (0, 1e-300, -5, 1e30))


def test_runs_and_reports_of_a_live_run_and_of_a_dead_one(toy_job, tmp_path, capsys):
    storage, seen = tmp_path / "runs", []

    def look():
        seen.extend(raytrain_jobs.runs(storage).runs)
        raytrain_jobs.report(storage / "toy", out=tmp_path / "live.html")
        shutil.copytree(storage / "toy", storage / "dead")  # what a kill would leave

    with before_step(7, look):
        best = raytrain_jobs.train(toy_job).best_metrics["mse"]
    assert [(row["state"], row["step"]) for row in seen] == [("running", 5)]
    assert any("running at step 5 of 12" in text for text in Page(tmp_path / "live.html").texts)
    write(storage / "broken/run.json", "{")
    capsys.readouterr()
    main(["runs", str(storage), "--json"])
    rows = {row["name"]: row for row in json.loads(capsys.readouterr().out)["runs"]}
    assert {name: row["state"] for name, row in rows.items()} == {
        "toy": "finished",
        "dead": "interrupted",
        "broken": "unreadable",
    }
    assert (rows["toy"]["best"], rows["toy"]["step"], rows["toy"]["age_seconds"] < 60) == (best, 12, True)
    main(["runs", str(storage)])
    assert re.search(r"toy .* finished +12/12 +mse ", capsys.readouterr().out)


def test_a_moved_run_evaluates_reports_and_resumes(tiny_job, tmp_path):
    job = tiny_job("counting")
    train_until(5, job, "train.validate_every=4")
    moved = shutil.move(tmp_path / "runs/counting", tmp_path / "else where")
    assert raytrain_jobs.eval(moved).metrics == status(moved)["best"]["metrics"]
    assert Page(raytrain_jobs.report(moved, out=tmp_path / "page.html").out).count("img") >= 4
    raytrain_jobs.train(moved / "job.yaml")
    assert [start["step"] for start in status(moved)["starts"]] == [0, 5]


def test_a_long_history_is_not_read_into_python_objects(toy_job, tmp_path):
    run = raytrain_jobs.train(toy_job).run

    def peak_bytes(steps):
        shutil.rmtree(run / "metrics")
        written = History(RunFolder.at(run), 0, with_tensorboard=False)
        for step in range(1, steps + 1):
            written.add(step, "train", {f"part {number}": step for number in range(10)})
            if step % 500 == 0:
                written.flush()
        tracemalloc.start()
        try:
            raytrain_jobs.report(run, out=tmp_path / "page.html")
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    short, long = peak_bytes(1000), peak_bytes(10_000)
    assert (long - short) / 90_000 < 32  # bytes a row, whose step and value take 16
    assert RunReader(RunFolder.at(run), "").curves["train", "part 3"][0] == (34, 17.5)  # the mean of steps 1 to 34
