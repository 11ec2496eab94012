import pytest

from gpu_watchdog.config.problems import ConfigError
from gpu_watchdog.config.settings import load_settings


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def load(text):
        (path := tmp_path / "c.yaml").write_text(text)
        return load_settings(path.relative_to(tmp_path))

    return load


def test_an_empty_file_or_section_means_the_defaults_and_touches_nothing(load):
    assert load("") == load("bus:\nengine:\n  # dry_run: true\n") == load_settings(None)
    settings = load("")
    assert (settings.bus.url, settings.engine.scheduler, settings.engine.receivers) == ([], None, {})


def test_values_are_read_as_people_mean_them(load):
    settings = load(
        "agent: {node: 007, labels: {rack: 012, spot: no}, interval: 200ms}\nengine: {dry_run: Yes, max_cordoned: 3}"
    )
    assert (settings.agent.node, settings.agent.labels, settings.agent.interval) == (
        "007",
        {"rack": "012", "spot": "no"},
        0.2,
    )
    assert (settings.engine.dry_run, settings.engine.max_cordoned) == (True, "3")


def test_anchors_and_merges_work(load):
    text = "engine:\n  receivers:\n    a: &a {kind: webhook, url: 'http://a.example'}\n"
    text += "    b: {<<: *a, min_severity: critical}"
    b = load(text).engine.receivers["b"]
    assert (b.kind, b.min_severity) == ("webhook", "critical")


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("agent:\n  intervall: 1s", 'c.yaml:2: unknown key "intervall"; did you mean "interval"?'),
        ("\nEngine: {}", 'c.yaml:2: unknown key "Engine"; did you mean "engine"?'),
        (
            "engine:\n  scheduler:\n    kind: kubernets",
            'c.yaml:3: unknown kind "kubernets"; did you mean "kubernetes"?',
        ),
        ("engine:\n  scheduler:\n    kind: kubernetes\n    kubconfig: x", 'c.yaml:4: unknown key "kubconfig"; did you'),
        ("engine:\n  scheduler:\n    kind: kubernetes\n    node_labels: pool, zone", "c.yaml:4: node_labels: "),
        ("engine:\n  scheduler:\n    kind: kubernetes\n    node_labels: [pool=a]", 'c.yaml:4: node_labels: "pool=a"'),
        ("engine:\n  scheduler: {kind: slurm, node_labels: [Features]}", 'c.yaml:2: unknown label "Features" for'),
        ("engine:\n  remediation:", 'c.yaml:2: "remediation" has no value'),
        ("engine:\n  remediation:\n    steps: [reboot, reset_gpu]", "c.yaml:3: reset_gpu is the least step"),
        ("engine:\n  remediation:\n    steps: [reboot, reboot]", 'c.yaml:3: "reboot" is there twice'),
        ("engine:\n  remediation:\n    steps: [rebot]", 'c.yaml:3: unknown step "rebot"; did you mean "reboot"?'),
        ("engine:\n  remediation:\n    steps: [{run: x}]", 'c.yaml:3: unknown command "x"'),
        ("agent:\n  remedies:\n    reset_gpu:", 'c.yaml:3: "reset_gpu" has no value'),
        ("agent:\n  remedies:\n    reboot: {}", 'c.yaml:3: the key "argv" is missing'),
        ("agent:\n  gpu_operator:", 'c.yaml:2: "gpu_operator" has no value'),
        ("agent:\n  join: {}", "c.yaml:2: needs one of token_file, secret and secret_file"),
        ("agent:\n  join:\n    token_file: a\n    secret: hunter2", "c.yaml:4: has both token_file and secret"),
        ("agent:\n  join:\n    secret: ' '", "c.yaml:3: the secret is empty"),
        ("engine:\n  max_cordoned: 150%", 'c.yaml:2: max_cordoned: "150%" is neither a count'),
        ("engine:\n  max_cordoned: 0", "c.yaml:2: max_cordoned: the budget is never less than one node"),
        ("agent:\n  interval: 0s", "c.yaml:2: interval: must be longer than zero"),
        ("agent:\n  node: _fleet", 'c.yaml:2: node: "_fleet" is reserved for the whole fleet'),
        ("agent: [a]", "c.yaml:1: agent must be a mapping"),
        ("- a", "c.yaml:1: the file must be a mapping"),
        ("bus:\n  url: http://u:hunter2@host", "c.yaml:2: url: must look like nats://host:4222"),
        ('bus:\n  token: "hunter2', "c.yaml:2: not valid YAML"),
        ("bus:\n  token: *hunter2", "c.yaml:2: not valid YAML"),
        ("bus:\n  password: hunter2", "c.yaml:1: user and password"),
    ],
)
def test_a_mistake_is_named_and_a_secret_is_not(load, text, problem):
    with pytest.raises(ConfigError) as refusal:
        load(text)
    assert str(refusal.value).startswith(problem)
    assert "hunter2" not in str(refusal.value)


def test_the_environment_overrides_single_settings_at_any_depth(load, monkeypatch):
    monkeypatch.setenv("GPU_WATCHDOG_BUS__URL", "nats://127.0.0.1:1")
    monkeypatch.setenv("GPU_WATCHDOG_BUS__TOKEN", "12345")
    monkeypatch.setenv("GPU_WATCHDOG_AGENT__NODE", "1e3")
    monkeypatch.setenv("GPU_WATCHDOG_AGENT__LABELS", '{"rack": "r1", "row": 4}')
    monkeypatch.setenv("GPU_WATCHDOG_ENGINE__RULES", '["a", "b"]')
    monkeypatch.setenv("GPU_WATCHDOG_ENGINE__DRY_RUN", "true")
    monkeypatch.setenv("GPU_WATCHDOG_ENGINE__RECEIVERS__OPS__WEBHOOK_URL", "https://a.example/x")
    settings = load("bus: {prefix: mine}\nengine: {receivers: {Ops: {kind: slack}}}")
    assert (settings.bus.prefix, settings.bus.secret("token"), len(settings.bus.url)) == ("mine", "12345", 1)
    assert (settings.agent.node, settings.agent.labels) == ("1e3", {"rack": "r1", "row": "4"})
    assert (len(settings.engine.rules), settings.engine.dry_run) == (2, True)
    assert settings.engine.receivers["Ops"].secret("webhook_url") == "https://a.example/x"


@pytest.mark.parametrize(
    ("name", "words"), [("AGENT__INTERVAL", '"5" is not a duration'), ("AGENT__INTERVALL", 'did you mean "interval"?')]
)
def test_a_mistake_in_the_environment_names_the_variable(load, monkeypatch, name, words):
    monkeypatch.setenv(f"GPU_WATCHDOG_{name}", "5")
    with pytest.raises(ConfigError) as refusal:
        load("agent: {timeout: 1s}")
    assert (str(refusal.value).startswith(f"GPU_WATCHDOG_{name}: "), words in str(refusal.value)) == (True, True)


@pytest.mark.parametrize(("name", "key"), [("BUS", "PREFIX"), ("AGENT__LABELS", "ROW")])
def test_a_mapping_with_a_typo_is_refused_though_another_variable_sets_one_of_its_keys(load, monkeypatch, name, key):
    monkeypatch.setenv(f"GPU_WATCHDOG_{name}", '{"url": "nats://127.0.0.1:1",}')
    monkeypatch.setenv(f"GPU_WATCHDOG_{name}__{key}", "mine")
    with pytest.raises(ConfigError, match=f"^GPU_WATCHDOG_{name}: "):
        load("")


def test_a_section_in_the_environment_may_start_with_white_space(load, monkeypatch):
    monkeypatch.setenv("GPU_WATCHDOG_BUS", '\n  {"prefix": "mine"}\n')
    monkeypatch.setenv("GPU_WATCHDOG_BUS__REPLICAS", "3")
    bus = load("").bus
    assert (bus.prefix, bus.replicas) == ("mine", 3)


@pytest.mark.parametrize(
    ("variables", "prefix", "labels"),
    [
        ({"BUS": "null", "AGENT": " null\n"}, "file", {"Rack": "r1"}),
        ({"BUS": "null", "BUS__PREFIX": "key"}, "file", {"Rack": "r1"}),
        ({"BUS": "", "BUS__PREFIX": "null", "STATE_DIR__X": "1"}, "null", {"Rack": "r1"}),
        ({"BUS": '{"prefix": null}'}, "gpuwatchdog", {"Rack": "r1"}),
        ({"BUS__PREFIX": "key", "BUS": '{"prefix": "section"}'}, "key", {"Rack": "r1"}),
        ({"BUS__PREFIX": "first", "bus__prefix": "a-second"}, "a-second", {"Rack": "r1"}),
        ({"AGENT__LABELS__RACK": " [2]"}, "file", {"Rack": " [2]"}),
        ({"AGENT__LABELS__Straße": "3"}, "file", {"Rack": "r1", "straße": "3"}),
        ({"AGENT__LABELS": '{"a": 1}', "AGENT__LABELS__B": "2"}, "file", {"Rack": "r1", "a": "1"}),
        ({"AGENT": '{"labels": {"a": 1}}', "AGENT__LABELS": '{"b": 2}'}, "file", {"Rack": "r1", "b": "2"}),
        ({"AGENT": '{"labels": {"a": 1}}', "AGENT__LABELS__B": "2"}, "file", {"Rack": "r1", "a": "1", "b": "2"}),
    ],
)
def test_variables_mean_what_they_did_in_the_first_release(load, monkeypatch, variables, prefix, labels):
    for name, value in variables.items():
        monkeypatch.setenv(f"GPU_WATCHDOG_{name}", value)
    settings = load("bus: {prefix: file}\nagent: {labels: {Rack: r1}}")
    assert (settings.bus.prefix, settings.agent.labels) == (prefix, labels)


@pytest.mark.parametrize(("name", "value"), [("AGENT", "null"), ("AGENT__NODE", ""), ("NODE", "n1")])
def test_a_mistake_in_the_file_is_not_blamed_on_a_variable_that_sets_nothing(load, monkeypatch, name, value):
    monkeypatch.setenv(f"GPU_WATCHDOG_{name}", value)
    with pytest.raises(ConfigError, match=r"^c\.yaml:2: node"):
        load("agent:\n  node: _fleet")


def test_a_secret_comes_from_its_file_when_it_is_needed(load, tmp_path):
    bus = load("bus: {token_file: token}").bus
    with pytest.raises(ConfigError, match="token: cannot be read"):
        bus.secret("token")
    (tmp_path / "token").write_bytes(b"\xef\xbb\xbfhunter2\r\n")
    assert bus.secret("token") == "hunter2"


def test_the_proof_for_joining_is_the_secret_or_what_its_file_holds_now(load, tmp_path):
    assert load("agent: {join: {secret: hunter2}}").agent.join.proof() == "hunter2"
    for key in ("token_file", "secret_file"):
        join = load(f"agent: {{join: {{{key}: proof}}}}").agent.join
        (tmp_path / "proof").write_text("\n")
        with pytest.raises(ConfigError, match=r"proof: the file for agent\.join is empty"):
            join.proof()
        (tmp_path / "proof").write_bytes(b"\xef\xbb\xbfhunter2\r\n")
        assert join.proof() == "hunter2"
