"""The report, as a real browser shows it."""

import json
import random
import re
import shutil
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from playwright.async_api import async_playwright, expect

import rlray
from benchmarks.report import make_run
from rlray.cli import main
from rlray.cluster import launch
from rlray.data.arrow import group_rows, to_table
from rlray.data.history import History, Message, ToolCall, assistant, user
from rlray.data.packed import pack_group
from rlray.data.trajectory import WAITS, Group, Segment, Trajectory, Turn
from rlray.monitor.report import sample
from rlray.monitor.report.curves import learning_trend
from rlray.monitor.report.timeline import timeline
from rlray.store.disk import Disk
from rlray.store.run_folder import RunFolder
from rlray.text import printable
from tests import runs

OFFLINE = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync", "--host-resolver-rules=MAP * ~NOTFOUND"),
]
MARKUP = "</script><script>window.ran = 1</script><!--<script><img src=http://127.0.0.1:1 onerror=ran=1>$data &amp;"
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
async def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if not program:
        pytest.skip("needs chromium on PATH")
    async with async_playwright() as playwright:
        yield await playwright.chromium.launch(executable_path=program, args=OFFLINE)


@pytest.fixture
async def show(browser):
    """Writes a run's report and opens it. No page may ask for anything else, fail, or break its own policy."""
    page = await browser.new_page()
    files = set()
    requests = []
    errors = []
    page.set_default_timeout(120_000)
    page.on("request", lambda request: requests.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda message: errors.append(message.text))

    async def show(run):
        assert main(["report", str(run)]) == 0
        url = (run / "report.html").as_uri()
        files.add(url)
        await page.goto(url)
        return page

    yield show
    await page.close()
    assert set(requests) == files
    assert errors == []


def make_episode(reply, reward, versions=(0, 0), finish="stop", before=()):
    segment = Segment()
    segment.add_context([1, 2, 3])
    segment.add_sampled([4] * len(versions), [-1.0] * len(versions), versions)
    history = History([*before, user("What is it?"), reply if isinstance(reply, Message) else assistant(reply)])
    return Trajectory(0, history, [segment], [Turn(0, 3, 3 + len(versions), finish)], "done", reward)


def trained(step, id, *episodes):
    """The stored rows of a group that was trained at `step`."""
    advantages = [None if each.reward is None else each.reward - 0.5 for each in episodes]
    return group_rows(
        pack_group(Group(f"task-{id}", id, list(episodes), "generator-0", step, step + 0.5)), step, advantages
    )


def train_row(step, **metrics):
    times = {"started": step + 0.6, "wait_seconds": 0.6, "train_seconds": 0.2, "publish_seconds": 0.1}
    return {"kind": "train", "step": step, "reward": 0.5, "elapsed": step} | times | metrics


@pytest.fixture
def write(tmp_path):
    """Makes a run's folder from each step's rows of trajectories, and from metrics."""

    def write(steps=(), metrics=None, output=tmp_path / "run"):
        folder = RunFolder(output)
        with folder.driving(rlray.Config(model="a/model", output=output, env={"url": "http://127.0.0.1:1"})):
            for step, rows in enumerate(steps, 1):
                sink = pa.BufferOutputStream()
                pq.write_table(rows if isinstance(rows, pa.Table) else to_table(rows), sink)
                folder.trajectories(step).write(bytes(sink.getvalue()))
            for row in metrics or [train_row(step + 1) for step in range(len(steps))]:
                folder.append_metrics(row)
        return output

    return write


def data_in(page):
    """The JSON that a report's page holds."""
    return json.loads(re.search(r'type="application/json">(.*?)</script>', page.decode(), re.S)[1])


async def test_a_real_run_has_curves_a_timeline_and_conversations(configure, games, show):
    env = {"url": games, "reset": {"turns": 2}}
    config = configure(env=env, train={"steps": 3}, eval={"tasks": 2}, generators={"count": 2, "max_episodes": 4})
    await runs.train(config)
    page = await show(config.output)
    episodes = runs.episodes(config)

    reward = page.locator("#leading .chart").first
    await expect(reward).to_have_attribute("data-name", "reward")
    await expect(reward.locator("circle")).to_have_count(3 + 2)
    await expect(page.locator("#actors div")).to_have_text(["learner", *sorted({e["generator"] for e in episodes})])
    await expect(page.locator("#tracks rect[data-step]")).to_have_count(3 * 3 + 6)
    await expect(page.locator("#found")).to_have_text("24 episodes in 6 groups")
    await expect(page.locator(".note")).to_have_count(0)

    shown = sorted((row for row in episodes if row["group_id"] == 4), key=lambda row: -row["reward"])
    for name in ("reward", "advantage"):
        values = map(float, await page.locator(f".episode .{name}").all_inner_texts())
        assert list(values) == pytest.approx([row[name] for row in shown], rel=0.01, abs=1e-5)
    for row, episode in zip(shown, await page.locator("#group .episode").all(), strict=True):
        await expect(episode.locator(".turn")).to_have_count(2)
        tokens = sum(sum(segment["loss_mask"]) for segment in row["segments"])
        await expect(episode.locator("summary")).to_contain_text(f"{tokens} of ")
        assert set(map(int, re.findall(r"tokens? of v(\d+)", await episode.inner_text()))) == runs.versions(row)
    assert len({(await episode.bounding_box())["y"] for episode in await page.locator(".episode").all()}) <= 2

    await reward.locator("svg").hover(position={"x": 5, "y": 50})
    await expect(page.locator("#tip")).to_contain_text(re.compile(r"step 0\s+eval: \d"))
    await page.fill("#zoom", "1")
    assert await page.locator("#tracks").evaluate("node => node.scrollWidth / node.clientWidth") == 2
    await reward.locator("svg").click(position={"x": 5, "y": 50})
    await expect(page.locator("#list button")).to_have_text([re.compile("Step 1")] * 2)
    await page.locator("#tracks .opens[data-step='2']").last.click()
    await expect(page.locator("#group")).to_contain_text("step 2")

    background = "getComputedStyle(document.body).backgroundColor"
    light = await page.evaluate(background)
    await page.emulate_media(color_scheme="dark")
    assert await page.evaluate(background) != light


async def test_the_filters_combine(write, show):
    failed = group_rows(pack_group(Group("task-9", 9, [], error="the server broke")))
    run = write(
        [
            trained(1, 0, make_episode("a cat", 0.0), make_episode("a Dog (big)", 1.0)),
            trained(
                2,
                1,
                make_episode("a dog", 0.25, finish="length"),
                make_episode("a fish", None),
                make_episode("a bird", 0.75),
            )
            + failed,
            trained(3, 2, make_episode("an owl", 1.0), make_episode("an elk", 1.0)),
        ]
    )
    page = await show(run)
    for fields, found, replies in [
        ({}, "8 episodes in 4 groups", ["an owl", "an elk"]),
        ({"order": "lowest"}, "8 episodes in 4 groups", ["a Dog (big)", "a cat"]),
        ({"firstStep": "2", "lastStep": "2"}, "4 episodes in 2 groups", ["a bird", "a dog", "a fish"]),
        ({"highest": "0"}, "1 episode in 1 group", ["a cat"]),
        ({"status": "unscored"}, "1 episode in 1 group", ["a fish"]),
        ({"status": "truncated"}, "1 episode in 1 group", ["a dog"]),
        ({"status": "flat"}, "2 episodes in 1 group", ["an owl", "an elk"]),
        ({"text": "DOG"}, "2 episodes in 2 groups", ["a dog"]),
        ({"text": "dog", "lowest": "0.5"}, "1 episode in 1 group", ["a Dog (big)"]),
        ({"text": "(b"}, "1 episode in 1 group", ["a Dog (big)"]),
        ({"text": "zebra"}, "0 episodes in 0 groups", []),
        ({"text": "broke", "status": "set_aside"}, "1 episode in 1 group", []),
    ]:
        await page.click("#clear")
        for name, value in fields.items():
            if name in ("status", "order"):
                await page.select_option(f"[name={name}]", value)
            else:
                await page.fill(f"[name={name}]", value)
        await expect(page.locator("#found")).to_have_text(found)
        assert await page.locator(".episode .text").all_inner_texts() == replies
    await expect(page.locator("#group .error mark")).to_have_text("broke")


async def test_markup_stays_text_wherever_it_comes_from(write, show):
    call = Message("assistant", "\x1b[2J\u202e", (ToolCall(MARKUP, {"code": MARKUP}),), {MARKUP: MARKUP})
    episodes = [make_episode(MARKUP, 1.0), make_episode(call, 0.0, before=[Message(MARKUP, MARKUP)])]
    episodes[0].parts = {MARKUP: 1.0, "other": None}
    episodes[0].extras = {MARKUP: float("nan")}
    rows = group_rows(pack_group(Group(MARKUP, 0, episodes, MARKUP, 1.0, 1.5)), 1, [1.0, -1.0])
    run = write(
        [rows + group_rows(pack_group(Group("1", 1, [], error=MARKUP)))], [train_row(1, **{MARKUP: 1, "__proto__": 2})]
    )
    status = RunFolder(run).status
    with status.showing(1):
        status.end("failed", error=MARKUP + "\ud800")
    page = await show(run)
    await page.fill("[name=text]", "<script>")
    assert await page.locator(".sampled .text").all_text_contents() == [MARKUP, r"\x1b[2J\u202e"]
    for selector in ("#error", ".call", "#actors", "#constants", "#saying", "#list"):
        await expect(page.locator(selector)).to_contain_text(MARKUP)
    assert await page.evaluate("[window.ran ?? null, document.scripts.length, document.images.length]") == [None, 2, 0]


async def test_the_content_security_policy_blocks_requests_and_markup(write, browser):
    run = write()
    assert main(["report", str(run)]) == 0
    page = await browser.new_page()
    await page.goto((run / "report.html").as_uri())
    assert await page.evaluate("fetch('data:,').then(() => 'sent', () => 'blocked')") == "blocked"
    assert "TrustedHTML" in await page.evaluate("() => { try { tip.innerHTML = 'x' } catch (e) { return e.message } }")
    await page.close()


async def test_a_turn_shows_its_tokens_by_version_and_a_prompts_own_reply_shows_none(write, show):
    example = [user("As an example?"), assistant("This.")]
    episodes = [
        make_episode("That.", 1.0, (3, 3, 4), before=example),
        make_episode("None.", None, (4,), "length", example),
    ]
    page = await show(write([trained(1, 0, *episodes)]))
    await expect(page.locator("#group > .message .text")).to_have_text(["As an example?", "This.", "What is it?"])
    await expect(page.locator(".turn > span")).to_have_text(
        ["2 tokens of v3", "1 token of v4", "1 token of v4", "cut off"]
    )
    await expect(page.locator(".episode summary")).to_have_text(["3 of 6 tokens trained", "0 of 4 tokens trained"])


async def test_any_metric_is_drawn_and_columns_may_come_and_go(write, show):
    rows = trained(1, 0, make_episode("a", 1.0), make_episode("b", float("nan")))
    replayed = to_table(row | {"steps": [1, 5]} for row in rows).append_column("env", pa.array(["maze"] * 2))
    bare = to_table(trained(2, 1, make_episode("c", 1.0), make_episode("d", 0.0))).select(
        ["group_id", "reward", "messages"]
    )
    extra = [{"zeal": n, "entropy": n, "logprob_gap": None, "words": "text", "same": 7} for n in (1, 2)]
    scores = {"reward": 0.1, "eval/easy/reward": 0.1, "eval/hard/reward": 0.0, "eval/hard/reward_stderr": None}
    evaluation = {"kind": "eval", "step": 2, "elapsed": 3} | scores
    run = write([replayed, bare, []], [train_row(1, **extra[0]), train_row(2, **extra[1]), evaluation])
    (run / "trajectories/step-000003.parquet").write_text("damaged")
    page = await show(run)
    await expect(page.locator("#leading .title .clip")).to_have_text(["reward", "seconds per step", "entropy"])
    await expect(page.locator("[data-name=reward] .legend span")).to_have_text(
        ["train 0.5", "eval easy 0.1", "eval hard 0"]
    )
    await page.click("#more summary")
    await expect(page.locator("#others [data-name=zeal] circle")).to_have_count(2)
    await expect(page.locator("#constants")).to_have_text("samealways 7")
    await expect(page.locator(".note")).to_have_text("The trajectories of these steps cannot be read: 3.")
    await expect(page.locator(".episode .text")).to_have_text(["c", "d"])
    await page.fill("[name=firstStep]", "5")
    await expect(page.locator("#group")).to_contain_text(re.compile("trained in steps 1, 5.*env: maze", re.S))


async def test_a_live_run_without_a_step_has_a_report(configure, show):
    config = configure()
    with RunFolder(config.output).driving(config):
        page = await show(config.output)
    await expect(page.locator("#state")).to_have_text("starting")
    await expect(page.locator(".verdict")).to_have_text(["Too early to tell", "Too early to tell", "No episodes yet"])


async def test_100_000_episodes_are_sampled_to_under_20_mb_and_the_page_says_so(tmp_path, show, monkeypatch):
    run = tmp_path / "run"
    make_run(run, 100_000, groups=4, turns=1, tokens=1000)
    read = Disk.read
    reads = []

    def counted_read(file):
        reads.append(file.path.suffix)
        return read(file)

    monkeypatch.setattr(Disk, "read", counted_read)
    page = await show(run)
    assert reads.count(".parquet") == sample.MAX_STEPS
    assert (run / "report.html").stat().st_size < 20e6
    await expect(page.locator(".note")).to_contain_text(re.compile(r"This is a sample: \d+ groups .* of 3,125 steps"))
    await expect(page.locator("#curves-note")).to_contain_text("the mean of up to 8 steps")
    await expect(page.locator("#saying .quote")).to_contain_text(["Step 1 ", "Step 3125 "])
    await expect(page.locator("#tracks")).to_contain_text("3:26:40")
    await page.get_by_text("Show more").click()
    await expect(page.locator("#list .dots").nth(100)).to_be_visible()


def test_evaluations_that_ended_out_of_order_are_shown_by_step(write):
    late = [{"kind": "eval", "step": step, "reward": step / 10, "elapsed": 3} for step in (2, 0)]
    run = write(metrics=[train_row(1), train_row(2), *late])
    assert main(["report", str(run)]) == 0
    data = data_in((run / "report.html").read_bytes())
    assert data["learning"]["changes"][-1]["rewards"] == [0, 0.2]
    assert [point[0] for point in data["curves"][0]["series"][1]["points"]] == [0, 2]


def test_a_huge_reply_keeps_its_ends(write):
    run = write([trained(1, 0, make_episode("start" + "<" * 10**6 + "end", 1.0), make_episode("b", 0.0))])
    assert main(["report", str(run)]) == 0
    text = data_in((run / "report.html").read_bytes())["groups"][0]["episodes"][0]["messages"][0]["text"]
    assert re.fullmatch(r"start<+\n\[… 980,008 characters left out of this report …\]\n<+end", text)


@pytest.mark.parametrize(
    ("steps", "slope", "trend"), [(50, 0.01, "rising"), (50, -0.01, "falling"), (50, 0, "unclear"), (5, 1, "early")]
)
def test_a_trend_has_to_stand_out_from_the_noise(steps, slope, trend):
    noise = random.Random(0)
    rows = [train_row(step, reward=slope * step + noise.gauss(0, 0.1)) for step in range(steps)]
    assert learning_trend(rows)["trend"] == trend


async def test_the_bottleneck_and_the_warnings_stand_at_the_top(write, show):
    waits = {f"wait_seconds/{name}": 0.0 for name in WAITS} | {"wait_seconds/environment": 0.6}
    page = await show(write(metrics=[train_row(step, flat_share=1, staleness_max=2, **waits) for step in range(1, 7)]))
    await expect(page.locator("#speed")).to_contain_text(re.compile(r"Environment.*environment 60%.*max_staleness"))
    await expect(page.locator(".warning")).to_have_text([re.compile("the same reward")])


def test_the_timeline_leaves_out_the_time_between_a_stop_and_a_resume():
    metrics = [train_row(1, started=1000.6), train_row(2, started=9000.6)]
    rollouts = {1: [sample.Rollout(0, "g", 1000.0, 1000.5)], 2: [sample.Rollout(1, "g", 9000.0, 9000.5)]}
    assert [group["span"] for group in timeline(metrics, rollouts)["groups"]] == [(1.1, 1.6), (0.1, 0.6)]


def test_a_run_in_a_bucket_gets_its_report_there(write, bucket, capsys):
    assert main(["report", write([trained(1, 0, make_episode("a", 1.0), make_episode("b", 0.0))], output=bucket)]) == 0
    assert capsys.readouterr().out == f"Wrote {bucket}/report.html\n"
    assert len(data_in((RunFolder(bucket).root / "report.html").read())["groups"]) == 1


def test_the_report_command_names_a_foreign_folder_and_damaged_metrics(write, tmp_path, capsys, caplog):
    assert main(["report", str(tmp_path)]) == 2
    assert "is no rlray run" in capsys.readouterr().err
    (write() / "metrics.jsonl").write_text("{\n")
    assert main(["report", str(tmp_path / "run")]) == 0
    assert f"Line 1 of {tmp_path}/run/metrics.jsonl is damaged" in caplog.text


@pytest.mark.parametrize(("fault", "state"), [(rlray.UserError("no data"), "failed"), (KeyboardInterrupt(), "stopped")])
def test_a_run_that_ends_badly_leaves_a_report_or_else_a_warning(configure, monkeypatch, capsys, fault, state):
    rows = []

    def inject_fault(config):
        for row in rows:
            RunFolder(config.output).append_metrics(row)
        raise fault

    monkeypatch.setattr(launch, "secret_values", inject_fault)  # The first thing that a launch does.
    config = configure()
    report = config.output / "report.html"
    with pytest.raises(type(fault)):
        rlray.train(config)
    assert not report.exists()  # There is nothing to show yet.
    rows.append({"kind": "eval", "step": 0, "reward": 0.5, "elapsed": 1.0})
    with pytest.raises(type(fault)):
        rlray.train(config)
    assert data_in(report.read_bytes())["state"] == state
    assert f"Report: {report}" in capsys.readouterr().out
    report.unlink()
    report.mkdir()
    with pytest.raises(type(fault)):
        rlray.train(config)
    assert "Warning: No report was written" in capsys.readouterr().out


def test_a_start_that_is_refused_writes_no_report(configure):
    config = configure()
    with RunFolder(config.output).driving(config), pytest.raises(rlray.UserError, match="running"):
        rlray.train(config)
    assert not (config.output / "report.html").exists()


def test_the_driver_and_its_report_need_no_torch(write):
    script = "import sys, rlray.run, rlray.cli; sys.exit(rlray.cli.main(sys.argv[1:]) or 'torch' in sys.modules)"
    run = write([trained(1, 0, make_episode("a", 1.0), make_episode("b", 0.0))])
    subprocess.run([sys.executable, "-c", script, "report", str(run)], check=True)


async def test_the_report_has_a_tasks_reply_in_each_evaluation_and_the_changes_of_a_resume(show, configure, dataset):
    settings = {"env": dataset(holdout=0.25), "eval": {"tasks": 2, "every": 1}}
    assert await runs.train(configure(**settings, train={"steps": 1}))
    config = configure(**settings, train={"steps": 2, "lr": 0.01})
    assert await runs.train(config)
    page = await show(config.output)
    await expect(page.locator("#changes")).to_have_text("After step 1, train.lr changed from 0.001 to 0.01.")
    await page.select_option("#evaluated-task", index=1)
    await expect(page.locator("#versions .episode .row b:first-child")).to_have_text(["Step 0", "Step 1", "Step 2"])
    for step in range(3):
        episode = pq.read_table(config.output / f"evaluations/step-{step:06d}.parquet").to_pylist()[1]
        reply = json.loads(episode["messages"])[-1]["content"]
        assert await page.locator("#versions .episode .text").nth(step).text_content() == printable(reply)


async def test_the_comparison_has_a_line_for_each_run_and_shows_settings_as_text(browser, configure, tmp_path):
    for name, prompt in [("first", MARKUP), ("second", "plain")]:
        config = configure(output=tmp_path / name, env={"url": "http://127.0.0.1:1", "system_prompt": prompt})
        folder = RunFolder(config.output)
        with folder.driving(config):
            for step in (1, 2):
                folder.append_metrics({"kind": "train", "step": step, "reward": step * len(name), "elapsed": step})
    file = tmp_path / "page.html"
    assert main(["compare", str(tmp_path / "first"), str(tmp_path / "second"), "--output", str(file)]) == 0
    page = await browser.new_page()
    await page.goto(file.as_uri())
    await expect(page.locator("#table tr").last.locator("td")).to_have_text([MARKUP, "plain"])
    await expect(page.locator('[data-name="reward"] .legend span')).to_have_text(["first", "second"])
    await expect(page.locator('[data-name="reward"] polyline')).to_have_count(2)
    assert await page.evaluate("window.ran") is None
    await page.close()
