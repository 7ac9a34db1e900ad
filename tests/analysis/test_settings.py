import pytest

from orchestrator.analysis.settings import group_runs


def grouped(runs, keys=()):
    runs = runs if isinstance(runs, dict) else {name: {} for name in runs}
    return {setting.name: setting.runs for setting in group_runs(runs, list(keys)).settings}


@pytest.mark.parametrize(
    "form", ["r/{}_seed{}", "r/{}/seed_{}", "r/{}-s{}", "r/{}/s{}", "r/{},SEED={}", "r/seed{1}/{0}"]
)
def test_names_are_grouped_less_their_seed(form):
    names = {algorithm: [form.format(algorithm, seed) for seed in (2, 10)] for algorithm in ("a2c", "ppo")}
    assert grouped([*names["ppo"], *names["a2c"]]) == {f"r/{algorithm}": runs for algorithm, runs in names.items()}


@pytest.mark.parametrize(
    "names", [["r/bs32", "r/bs64"], ["r/1", "r/2"], ["r/vit_s16_seed1", "r/vit_s32_seed2"], ["r/s0.1", "r/s0.2"]]
)
def test_other_numbers_in_names_are_no_seeds(names):
    assert list(grouped(names).values()) == [[name] for name in names]


@pytest.mark.parametrize("key", ["seed", "train.random_seed", "dataSeed", "model.random_state", "seed_everything"])
def test_hyperparameters_are_grouped_less_their_seed_and_what_names_the_run(key):
    def of(n):
        naming = {"output_dir": f"/out/{n}", "wandb.run_name": f"calm-{n}", "where": f"/home/r/v{n}/x", "timestamp": n}
        return {"lr": [1, 1.0, 0.1, 0.1][n], key: n % 2, "title": f"try_seed{n % 2}", "exp_name": f"v{n}"} | naming

    assert grouped({f"r/v{n}": of(n) for n in range(4)}) == {"lr=1": ["r/v0", "r/v1"], "lr=0.1": ["r/v2", "r/v3"]}


@pytest.mark.parametrize(
    "key",
    [
        "data_dir",
        "model_name_or_path",
        "model.name",
        "seed_size",
        "task_id",
        "algo",
        "init_checkpoint_path",
        "train_start_date",
    ],
)
def test_a_value_that_says_what_is_trained_keeps_runs_apart(key):
    runs = {"r/a": {"seed": 1, key: "a"}, "r/b": {"seed": 2, key: "org/b"}}
    assert list(grouped(runs).values()) == [["r/a"], ["r/b"]]


def test_runs_with_the_same_seed_are_not_grouped():
    assert list(grouped({"a": {"seed": 1}, "b": {"seed": 1}}).values()) == [["a"], ["b"]]
    in_doubt = group_runs({f"v{n}": {"seed": n % 2} for n in range(4)}, [])
    assert (len(in_doubt.settings), "`setting`" in in_doubt.doubts[0]) == (4, True)


def test_a_number_in_a_name_is_no_seed_where_another_is_stated():
    assert len(grouped({f"vit_s{size}": {"model": f"vit_s{size}", "seed": 42} for size in (8, 16)})) == 2


def test_names_keep_settings_apart_whose_seeds_do_not_overlap():
    assert list(grouped({f"{'ab'[n // 2]}_seed{n}": {"seed": n} for n in range(4)})) == ["a", "b"]
    by_title = grouped({f"v{n}": {"seed": n, "name": "ab"[n // 2]} for n in range(4)})
    assert list(by_title.values()) == [["v0", "v1"], ["v2", "v3"]]


@pytest.mark.parametrize("form", ["a_seed{}_2026010{}-101512", "a__{}__170000003{}", "2026-01-0{1}_10-15/a_s{0}"])
def test_the_time_beside_a_seed_in_a_name_is_left_out(form):
    assert len(grouped([form.format(seed, seed) for seed in (1, 2)])) == 1


def test_a_switch_is_no_seed_and_a_tag_may_repeat_one():
    assert len(grouped({"a": {"fixed_seed": True}, "b": {"fixed_seed": False}})) == 2
    assert len(grouped({f"v{n}": {"seed": n, "tags": ["a", f"seed{n}"], "save": f"/out/{n}"} for n in range(2)})) == 1


def test_names_tell_what_hyperparameters_leave_out():
    runs = {f"{name}_s{seed}": {"seed": seed} for name in "ab" for seed in (1, 2)}
    assert grouped(runs) == {"a": ["a_s1", "a_s2"], "b": ["b_s1", "b_s2"]}
    runs = {"a_s1": {"lr": 1}, "a_s2": {"lr": 1}, "a_s3": {"lr": 2}}
    assert grouped(runs) == {"lr=1": ["a_s1", "a_s2"], "lr=2": ["a_s3"]}


def test_a_run_that_wrote_no_hyperparameters_stays_with_its_siblings():
    assert grouped({"a_s1": {"lr": 1, "seed": 1}, "a_s2": {"lr": 1, "seed": 2}, "a_s3": {}}) == {
        "a": ["a_s1", "a_s2", "a_s3"]
    }


def test_the_key_overrides_both_rules():
    runs = {"a_s1": {"lr": 1, "fold": 0}, "a_s2": {"lr": 2, "fold": 1}, "b": {"lr": 1, "fold": 2}}
    assert grouped(runs, ["lr"]) == {"lr=1": ["a_s1", "b"], "lr=2": ["a_s2"]}
    mistyped = group_runs(runs, ["lr", "folds"])
    assert (len(mistyped.settings), "did you mean 'fold'" in mistyped.doubts[0]) == (3, True)
