"""DeepSeek V4 against transformers: hyper-connections, compressed and indexed attention, and routing by table."""

import json
import shutil
from functools import cache

import deepseek_v4
import published
import pytest
import tiny
import torch
from checkpoints import assert_matches, edit_tensors, last_logits
from deepseek_v4 import NARROW
from tokenizers import ByteLevelBPETokenizer
from tokenizers.pre_tokenizers import ByteLevel

import tscompile
import tsrun
from tscompile import BuildError, passes
from tscompile.forecast import forecast
from tscompile.frontend import read_source
from tscompile.ir.reference import Evaluator
from tscompile.source_model import reference_logits
from tscompile.targets import TARGETS
from tsrun.sampling import Sampling
from tsrun.speculation.planner import Proposal
from tsrun.step import Output, Step

slow = pytest.mark.slow
OTHER_CPUS = [pytest.param(name, marks=slow) for name in ("x86-64-avx512", "x86-64-avx2")]
INDEXED_LAYER = {"num_hidden_layers": 1, "layer_types": deepseek_v4.KINDS[1:2], "sliding_window": 3}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return deepseek_v4.save(tmp_path_factory.mktemp("deepseek_v4"))


@cache
def expected(folder, length, seed=0):
    return reference_logits(folder, tiny.tokens(length, seed))


def assert_close(found, wanted, target):
    """A GPU's products are tf32, which now and then changes an entry or an expert."""
    error, limit = (tiny.usual_error, 0.04) if target == "h100" else (tiny.error, 2e-5)
    assert error(found, wanted) < limit


def changed(folder, tmp_path, **changes):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    (tmp_path / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_bytes()) | changes))
    return tmp_path


@pytest.mark.parametrize("target", ["h100", pytest.param("x86-64-avx2", marks=slow)])
def test_every_stage_matches_transformers(folder, target):
    source, ids, chip = read_source(folder, None, False), tiny.tokens(90), TARGETS[target]
    stages = {"model": source.graph}
    passes.run(source.graph, passes.target_passes(chip) + passes.bucket_passes(chip, 256, None), stages.__setitem__)
    for stage, graph in stages.items():
        evaluate = Evaluator(graph, source.tensors.read)
        for start, end in ((0, 1), (1, 79), (79, 90)):
            step = Step(32)
            step.add(ids[start:end], start, [1, 2, 0])
            step.outputs.append(Output(end - start - 1, 0, Sampling(), 0))
            assert tiny.error(evaluate(step)[0], expected(folder, 90)[end - 1]) < 1e-5, stage


@pytest.mark.parametrize("target", ["host", *OTHER_CPUS, "h100"])
def test_every_bucket_and_boundary(folder, load, target):
    length = 4200 if target == "h100" else 600
    model, ids, wanted = load(folder, target), tiny.tokens(length), expected(folder, length)
    for count in (1, 2, 8, 9, 10, 16, 17, 64, 65, 129, 257, 513, *(1025, 4096, 4200) * (length > 600)):
        positions = sorted({*range(0, count, max(1, count // 20)), count - 1})
        assert_close(model.logits(ids[:count], positions), wanted[positions], target)
    assert_close(model.logits(ids[:600]), wanted[:600], target)
    for positions in (range(140), range(length - 20, length)):
        assert_close(model.logits(ids, positions, stepwise=True), wanted[positions], target)


def test_gpu_kernels_in_the_interpreter(tmp_path, load):
    deepseek_v4.save(tmp_path, settings=deepseek_v4.TINY | INDEXED_LAYER | {"index_topk": 2, "hidden_size": 64})
    model, ids = load(tmp_path, "emulated", max_context=16), tiny.tokens(8)
    assert_close(model.logits(ids, [5, 6, 7], stepwise=True), expected(tmp_path, 8)[5:], "emulated")


def ragged_logits(device, prompts, chunks):
    """Each step takes a chunk of every prompt, and moves their states to other pages or leaves them, in turn."""
    size, states = device.plan["page_tokens"], device.state_pages
    pages = torch.randperm(len(prompts) * (2 + 2 * states), generator=torch.Generator()).view(len(prompts), -1).tolist()
    device.commit_pages(len(prompts) * (2 + 2 * states))
    done = [0] * len(prompts)
    for turn, counts in enumerate(chunks):
        step = Step(size)
        for index, (prompt, count, own) in enumerate(zip(prompts, counts, pages, strict=True)):
            start, done[index] = done[index], done[index] + count
            before, after = (own[2 + (turn + ahead) // 2 % 2 * states :][:states] for ahead in (0, 1))
            row = step.add(prompt[start : done[index]], start, own[:2], [(start, before), (done[index], after)])
            step.outputs.append(Output(row + count - 1, 0, Sampling(), 0))
        yield device.logits(step).copy(), list(done)


@pytest.mark.parametrize("target", ["host", pytest.param("emulated", marks=slow), "h100"])
def test_ragged_steps_over_scattered_pages(folder, load, target):
    model = load(folder, target, **{"max_context": 256} if target == "emulated" else {})
    chunks, prompts = [(1, 5, 7), (70, 2, 1), (3, 11, 8), (1, 1, 1)], [tiny.tokens(90, seed) for seed in range(3)]
    for found, done in ragged_logits(model.engine.device, prompts, chunks):
        wanted = [expected(folder, 90, seed)[count - 1] for seed, count in enumerate(done)]
        assert_close(found, torch.stack(wanted), target)


def assert_greedy(folder, prompt, generated, margin):
    logits = reference_logits(folder, prompt + generated)[len(prompt) - 1 : -1]
    shortfalls = logits.amax(1) - logits[range(len(generated)), generated]
    assert (shortfalls > margin).sum() <= len(generated) * margin


def answer(model, prompts, **options):
    sequences = [model.request(prompt, {"temperature": 0, "ignore_eos": True} | options).sequence for prompt in prompts]
    for sequence in sequences:
        model.engine.add(sequence)
    for sequence in sequences:
        list(model.engine.tokens(sequence))
    return sequences


def test_preempted_requests_resume(folder, artifact, load):
    device = load(folder).engine.device
    memory = device.least_bytes + (2 * device.state_pages + 5) * device.plan["page_bytes"]
    with tsrun.load(artifact(folder, "host"), max_memory=memory) as model:
        for sequence in answer(model, [tiny.tokens(60 - seed, seed) for seed in range(3)], max_tokens=90):
            assert_greedy(folder, sequence.prompt, sequence.generated, 1e-4)
        assert model.engine.scheduler.totals.preemptions > 0


@pytest.mark.parametrize("target", ["host", "h100"])
def test_batches_the_prefix_cache_and_drafts(folder, load, target, monkeypatch):
    model, margin = load(folder, target), 0.1 if target == "h100" else 1e-4
    prompts = [tiny.tokens(length, length) for length in (3, 150, 600)]

    def run(prompts):
        for sequence in (sequences := answer(model, prompts, max_tokens=30)):
            assert_greedy(folder, sequence.prompt, sequence.generated, margin)
        return sequences

    first = run(prompts)
    again = run([[*first[1].tokens, 5, 6], prompts[2][:-3] + [7] * 9])
    assert [sequence.cached >= least for sequence, least in zip(again, (179, 590), strict=True)] == [True, True]

    def half_right(streams, room):
        start = len(streams[0].tokens) if streams else 0
        right = first[1].tokens[start : start + 2]
        return Proposal({streams[0]: [*right, 300, 299]} if 150 < start < 174 else {})

    monkeypatch.setattr(model.engine.scheduler.speculator, "propose", half_right)
    totals = model.engine.scheduler.totals
    drafted, accepted = totals.drafted_tokens, totals.accepted_tokens
    run([prompts[1]])
    assert totals.drafted_tokens - drafted > totals.accepted_tokens - accepted >= (target == "host")


@pytest.mark.parametrize("threads", [3, pytest.param(7, marks=slow)])
def test_any_number_of_threads(folder, artifact, threads):
    with tsrun.load(artifact(folder, "host"), threads=threads) as model:
        found = model.logits(tiny.tokens(600), range(70, 80), stepwise=True)
    assert_close(found, expected(folder, 600)[70:80], "host")


@pytest.mark.parametrize("target", ["host", pytest.param("emulated", marks=slow), "h100"])
def test_equal_scores_choose_the_earliest_entries(folder, tmp_path, load, target):
    def level(tensors):
        return tensors | {name: x * 0 for name, x in tensors.items() if "weights_proj" in name}

    edit_tensors(changed(folder, tmp_path), level)
    model, ids = load(tmp_path, target, **{"max_context": 256} if target == "emulated" else {}), tiny.tokens(70)
    assert_close(model.logits(ids, [69]), last_logits(tmp_path, ids)[None], target)


def assert_published(model, folder, length, stepwise):
    ids, wanted = tiny.tokens(length), expected(folder, length)
    spread, boundary = range(length - 1, 0, -(length // 40))[::-1], range(2040, 2060)
    for positions, alone in (
        (spread, False),
        (range(140), False),
        (boundary, False),
        (boundary, True),
        (stepwise, True),
    ):
        error = tiny.usual_error(model.logits(ids[: positions[-1] + 1], positions, stepwise=alone), wanted[positions])
        print(positions, alone, error)
        assert error < 0.05
    for counts in ((3, 127, 130, 700, 2050, length - 99), (4, 129, 200, 900, 2056, length)):
        sequences = answer(model, [ids[:count] for count in counts], max_tokens=1, logprobs=20)
        tops = [dict(sequence.picker.logprobs[0].top) for sequence in sequences]
        exact = [wanted[count - 1].log_softmax(0)[list(top)] for count, top in zip(counts, tops, strict=True)]
        print("batched", error := tiny.usual_error([list(top.values()) for top in tops], torch.stack(exact)))
        assert error < 0.015
    assert sequences[-1].cached == length - 99


@slow
def test_the_published_configuration_with_narrow_layers(tmp_path, load, caplog):
    deepseek_v4.save_as_shipped(tmp_path, **NARROW, num_attention_heads=8, n_routed_experts=32)
    assert_published(load(tmp_path), tmp_path, 2320, range(2295, 2310))
    assert "no effect" not in caplog.text


def test_the_published_configuration_at_full_width_on_an_h100(tmp_path, load):
    if not torch.cuda.is_available():
        pytest.skip("needs a Hopper GPU")
    deepseek_v4.save_as_shipped(tmp_path, n_routed_experts=8)
    assert_published(load(tmp_path, "h100"), tmp_path, 4400, range(4340, 4360))


def test_more_entries_than_a_program_holds_on_an_h100(tmp_path, load):
    if not torch.cuda.is_available():
        pytest.skip("needs a Hopper GPU")
    longer = {"index_topk": 512, "max_position_embeddings": 12000, "index_n_heads": 16}
    deepseek_v4.save(tmp_path, settings=deepseek_v4.TINY | INDEXED_LAYER | longer)
    model, ids = load(tmp_path, "h100"), tiny.tokens(12000)
    for positions, alone in ((range(8000, 12000, 70), False), (range(11900, 12000), False), (range(8180, 8200), True)):
        assert (
            tiny.usual_error(model.logits(ids, positions, stepwise=alone), expected(tmp_path, 12000)[positions]) < 0.02
        )


def test_the_format_and_names_that_it_ships_with(tmp_path, caplog):
    deepseek_v4.save_as_shipped(tmp_path, **NARROW, num_attention_heads=8, n_routed_experts=8, index_n_heads=4)
    assert_matches(tmp_path)
    assert "multi-token prediction" in caplog.text
    assert "no effect" not in caplog.text
    read, assumed = (read_source(tmp_path, None, random).graph for random in (False, True))
    matrices = [
        {(kind.quantization.element, kind.shape) for kind in graph.types.values() if getattr(kind, "quantization", 0)}
        for graph in (read, assumed)
    ]
    assert matrices[0] == matrices[1] >= {("fp4", (1024, 128)), ("fp8", (4096, 128))}


def test_the_names_of_transformers(folder, tmp_path):
    deepseek_v4.save(tmp_path, original_names=False)
    assert tiny.error(last_logits(tmp_path, tiny.tokens(90)), expected(folder, 90)[-1]) < 1e-5


def test_a_dry_run_of_the_full_configuration():
    (plan,) = forecast(published.located("DeepSeek-V4-Flash"), ["h100"], draft="none")
    assert (round(plan.parameters / 1e9), plan.max_context) == (284, 2**20)
    assert plan.kv_per_token == 2 * (21 * (512 + 128) // 4 + 20 * 512 // 128)
    assert plan.state_per_sequence < 13e6
    assert plan.activations < 2e9


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"head_dim": 96}, "head_dim is 96.*power of two"),
        ({"o_groups": 4}, "o_groups"),
        ({"n_shared_experts": 2}, "n_shared_experts"),
        ({"norm_topk_prob": False}, "norm_topk_prob"),
        ({"scoring_func": "tanh"}, "scoring_func"),
        ({"layer_types": ["full_attention"] * 3}, "layer_types"),
        ({"compress_ratios": [0, 4, 16]}, "compress_ratios"),
        ({"compress_rates": {"compressed_sparse_attention": 3}}, "compressed_sparse_attention is 3"),
        ({"index_topk": 5000}, "index_topk"),
        ({"n_routed_experts": 4}, "tid2eid.*0 to 3"),
        ({"mlp_layer_types": ["hash_moe"] * 3}, r"layers\.1\.mlp\.gate\.tid2eid"),
        ({"layer_types": deepseek_v4.KINDS[:2] + deepseek_v4.KINDS[:1]}, "does not use.*compressor"),
    ],
)
def test_settings_that_are_refused(folder, tmp_path, changes, cause):
    with pytest.raises(BuildError, match=cause):
        read_source(changed(folder, tmp_path, **changes), None, False)


def test_options_that_are_refused(folder, tmp_path):
    for options, cause in (
        ({"kv_dtype": "int8"}, "--kv-dtype.*compressed"),
        ({"max_context": 4201}, "allows 4200"),
        ({"targets": ["onnx"]}, "without hyper-connections"),
        ({"draft": folder}, "layers with a state"),
    ):
        with pytest.raises(BuildError, match=cause):
            tscompile.build(folder, tmp_path / "m.tsa", random_weights=True, **options)
    edit_tensors(changed(folder, tmp_path), lambda tensors: tensors | {"embed.weight": torch.zeros(1)})
    with pytest.raises(BuildError, match="name the same tensor"):
        read_source(tmp_path, None, False)


def test_chat_needs_a_template_beside_the_checkpoint(folder, tmp_path, caplog):
    """DeepSeek publishes its prompt format as Python. The prompts here are in that format."""
    begin, end, user, assistant = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>", "<｜User｜>", "<｜Assistant｜>"
    tokenizer = ByteLevelBPETokenizer({text: n for n, text in enumerate(sorted(ByteLevel.alphabet()))}, [])
    tokenizer.add_special_tokens([begin, end])
    tokenizer.add_tokens([user, assistant, "<think>", "</think>"])
    own = changed(folder, tmp_path / "checkpoint")
    tokenizer.save(str(own / "tokenizer.json"))
    (own / "tokenizer_config.json").write_text(json.dumps({"bos_token": {"content": begin}, "eos_token": end}))
    turns = {"system": "简短", "user": "你好", "assistant": "您好"}
    messages = [*({"role": role, "content": text} for role, text in turns.items()), {"role": "user", "content": "1+1?"}]
    remedy = "put a chat_template.jinja in the checkpoint's folder and build again"
    with tsrun.load(tscompile.build(own, tmp_path / "plain.tsa")) as model:
        assert remedy in caplog.text
        with pytest.raises(tsrun.RequestError, match=remedy):
            model.generate(messages)
        assert model.generate("你好", max_tokens=1).token_ids
    caplog.clear()
    shutil.copy(published.located("templates/deepseek-ai-DeepSeek-V4.jinja"), own / "chat_template.jinja")
    with tsrun.load(tscompile.build(own, tmp_path / "chat.tsa")) as model:
        assert remedy not in caplog.text
        for thinks, opening in ((False, "</think>"), (True, "<think>")):
            prompt = f"{begin}简短{user}你好{assistant}</think>您好{end}{user}1+1?{assistant}{opening}"
            assert (
                model.tokenize(messages, template_options={"enable_thinking": thinks}) == tokenizer.encode(prompt).ids
            )
        assert tokenizer.token_to_id(end) in model.info["eos_ids"]
