import contextlib
import copy
import importlib
import pickle
from unittest import mock

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers", minversion="5.17")

from opspec import ArgumentError  # noqa: E402
from opspec.integrations.transformers import kernelize  # noqa: E402
from tests.integrations.models import ARCHITECTURES, MODULES, VOCABULARY, mixers, tiny_model, torch_path  # noqa: E402

each_architecture = pytest.mark.parametrize("architecture", ARCHITECTURES)


@pytest.fixture(autouse=True)
def _transformers_runs_torch_code():
    with contextlib.ExitStack() as stack:
        for name in MODULES:
            stack.enter_context(torch_path(importlib.import_module(name)))
        yield


def pair(architecture, device, **changes):
    """The model on its own torch path, and a copy on our kernels."""
    theirs = tiny_model(architecture, device, **changes)
    return theirs, kernelize(copy.deepcopy(theirs))


def prompts(device, batch=2, length=7):
    return torch.randint(1, VOCABULARY, (batch, length), device=device)


def left_padded(device):
    tokens = prompts(device)
    tokens[0, :3] = 0
    return {"input_ids": tokens, "attention_mask": (tokens != 0).long()}


def assert_close(ours, theirs, tolerance=2e-5):
    assert (ours - theirs).abs().max() <= tolerance * theirs.abs().max()


def assert_same_gradients(ours, theirs, tolerance=2e-4):
    assert all(mixer.A_log.grad.any() for mixer in mixers(theirs))
    for mine, exact in zip(ours.parameters(), theirs.parameters(), strict=True):
        assert (mine.grad is None) == (exact.grad is None)
        if exact.grad is not None:
            assert_close(mine.grad, exact.grad, tolerance)


def cache_name(output):
    return next(name for name in ("cache", "cache_params", "past_key_values") if name in output)


@each_architecture
def test_generation_from_left_padded_prompts_gives_the_torch_paths_logits(architecture, device):
    theirs, ours = pair(architecture, device)
    batch, options = left_padded(device), {"max_new_tokens": 3, "return_dict_in_generate": True, "output_logits": True}
    with mock.patch("torch.nn.functional.conv1d", side_effect=AssertionError("the torch path ran")):
        mine = torch.stack(ours.generate(**batch, **options).logits)
    # Row by row, since the torch path of Falcon-H1 in transformers 5.17 mixes up the rows of a decoded batch.
    rows = [theirs.generate(**{name: value[[row]] for name, value in batch.items()}, **options) for row in (0, 1)]
    exact = torch.cat([torch.stack(row.logits) for row in rows], dim=1)
    assert_close(mine, exact)


@each_architecture
def test_training_on_a_padded_batch_gives_the_torch_paths_gradients(architecture, device):
    theirs, ours = pair(architecture, device)
    batch = left_padded(device)
    outputs = [model.train()(**batch, labels=batch["input_ids"], use_cache=False) for model in (ours, theirs)]
    assert_close(outputs[0].logits, outputs[1].logits)
    for output in outputs:
        output.loss.backward()
    assert_same_gradients(ours, theirs)


@each_architecture
def test_every_architecture_hands_seq_idx_to_its_mixers(architecture, device):
    ours, tokens, seen = kernelize(tiny_model(architecture, device)), prompts(device, 1), []
    mixers(ours)[0].register_forward_hook(lambda module, arguments, result: seen.append(result))
    numbers = torch.tensor([[0, 0, 0, 1, 1, 1, 1]], dtype=torch.int32, device=device)
    with torch.no_grad():
        for marks in ({}, {"seq_idx": numbers}):
            ours(tokens, use_cache=False, **marks)
    assert torch.equal(seen[0][:, :3], seen[1][:, :3])
    assert not torch.allclose(seen[0][:, 3], seen[1][:, 3], atol=1e-3)


@torch.no_grad()
@each_architecture
def test_the_flattening_collators_default_batch_keeps_documents_apart(architecture, device):
    if architecture == "granite":
        pytest.importorskip("transformers", minversion="5.27", reason="its older attention mask ignores position_ids")
    theirs, ours = pair(architecture, device)
    documents = [prompts(device, 1, length) for length in (3, 1, 3)]
    batch = transformers.DataCollatorWithFlattening()([{"input_ids": document[0].tolist()} for document in documents])
    mine = ours(**{name: value.to(device) for name, value in batch.items()}, use_cache=False).logits
    assert_close(mine, torch.cat([theirs(document, use_cache=False).logits for document in documents], dim=1))


@torch.no_grad()
def test_position_ids_mark_documents_only_without_a_mask(device):
    theirs, ours = pair("bamba", device)
    tokens, positions = prompts(device), torch.tensor([[0, 1, 2, 0, 1, 2, 3]], device=device)
    masked = (tokens, torch.ones_like(tokens), positions)
    assert_close(*(model.model(*masked, use_cache=False)[0] for model in (ours, theirs)))
    packed = ours.model.forward(tokens, None, positions, use_cache=False)[0]  # as peft calls it; one row serves all
    assert_close(packed[:, 3:], theirs.model(tokens[:, 3:], use_cache=False)[0])
    with pytest.raises(ArgumentError, match=r"position_ids has shape \[1, 3\], expected the tokens', \[2, 7\]"):
        ours(tokens, position_ids=positions[:, :3])


@pytest.mark.parametrize("marks", ["seq_idx", "cu_seq_lens_q", "position_ids"])
def test_packed_documents_train_as_if_each_came_alone(marks, device):
    theirs, ours = pair("mamba2", device)
    documents = [prompts(device, 1, length) for length in (5, 1, 3)]
    collate = transformers.DataCollatorWithFlattening(return_seq_idx=True, return_flash_attn_kwargs=True)
    batch = collate([{"input_ids": document[0].tolist()} for document in documents])
    mine = ours.train()(batch["input_ids"].to(device), use_cache=False, **{marks: batch[marks].to(device)}).logits
    exact = torch.cat([theirs.train()(document, use_cache=False).logits for document in documents], dim=1)
    assert_close(mine, exact)
    for logits in (mine, exact):
        logits.square().sum().backward()
    assert_same_gradients(ours, theirs)


@torch.no_grad()
def test_decoding_after_a_packed_row_continues_its_last_document(device):
    theirs, ours = pair("mamba2", device)
    tokens = prompts(device, 1, 6)
    output = ours(tokens[:, :5], use_cache=True, seq_idx=torch.tensor([[0, 0, 0, 0, 1]], device=device).int())
    mine = ours(tokens[:, 5:], use_cache=True, **{cache_name(output): output[cache_name(output)]}).logits
    assert_close(mine, theirs(tokens[:, 4:]).logits[:, 1:])


@pytest.mark.parametrize("with_gradients", [False, True])
def test_a_prompt_fed_in_pieces_leaves_the_torch_paths_logits_and_cache(with_gradients, device):
    theirs, ours = pair("mamba2", device, time_step_limit=(0.1, 0.3))
    pieces, results = prompts(device, length=11).split([2, 6, 1, 2], dim=1), []
    for model in (ours, theirs):
        cache, logits = {}, []
        for piece in pieces:
            with torch.set_grad_enabled(with_gradients and model is ours):
                output = model(piece, use_cache=True, **cache)
            cache = {cache_name(output): output[cache_name(output)]}
            logits.append(output.logits)
        (layer,) = output[cache_name(output)].layers
        assert getattr(layer, "cumulative_length_linear", 11) == 11
        results.append((torch.cat(logits, dim=1), layer.conv_states[0], layer.recurrent_states[0]))
    for mine, exact in zip(*results, strict=True):
        assert_close(mine, exact)


def test_gradients_pass_through_the_cache(device):
    theirs, ours = pair("mamba2", device)
    tokens = prompts(device)
    output = ours(tokens[:, :4], use_cache=True)
    ours(tokens[:, 4:], **{cache_name(output): output[cache_name(output)]}).logits.square().sum().backward()
    theirs(tokens, use_cache=False).logits[:, 4:].square().sum().backward()
    assert_same_gradients(ours, theirs)


@torch.no_grad()
def test_a_cache_that_records_its_past_can_drop_rejected_tokens(device):
    pytest.importorskip("transformers", minversion="5.27", reason="older caches cannot roll back a recurrent state")
    theirs, ours = pair("mamba2", device)
    tokens = prompts(device)
    cache = ours(tokens[:, :2], use_cache=True).cache
    cache.activate_past_recording(recurrent_states_to_keep=2)
    drafted = ours(torch.cat([tokens[:, 2:4], prompts(device, length=2)], dim=1), cache=cache).logits
    cache.crop(-2)
    mine = torch.cat([drafted[:, :2], ours(tokens[:, 4:], cache=cache).logits], dim=1)
    assert_close(mine, theirs(tokens).logits[:, 2:])


@pytest.mark.parametrize("architecture", ["mamba2", pytest.param("falcon_h1", marks=pytest.mark.gpu)])
def test_autocast_and_checkpointing_train_within_bf16s_rounding(architecture, device):
    theirs, ours = pair(architecture, device)
    tokens = prompts(device)
    ours.gradient_checkpointing_enable()
    rounded = copy.deepcopy(theirs)
    for model in (ours, rounded, theirs):
        with torch.autocast(device, torch.bfloat16, enabled=model is not theirs):
            loss = model.train()(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
    for mine, peer, exact in zip(*(model.parameters() for model in (ours, rounded, theirs)), strict=True):
        # On so small a model, bf16 alone can move the torch path's gradients by more than a tenth.
        error, peers_error = ((other.grad - exact.grad).abs().max() for other in (mine, peer))
        assert error <= max(0.1 * exact.grad.abs().max(), peers_error)


def test_torch_compile_trains_without_a_break_in_the_graph(device):
    theirs, ours = pair("mamba2", device)
    tokens = prompts(device)
    torch.compiler.reset()
    compiled = torch.compile(ours.train(), fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager")
    for model in (compiled, theirs.train()):
        model(tokens, labels=tokens, position_ids=torch.arange(7, device=device)[None], use_cache=False).loss.backward()
    assert_same_gradients(ours, theirs)


@torch.no_grad()
def test_torch_compile_decodes_in_the_cache(device):
    theirs, ours = pair("mamba2", device)
    tokens = prompts(device)
    output = ours(tokens[:, :4], use_cache=True)
    cache = {cache_name(output): output[cache_name(output)]}
    torch.compiler.reset()
    compiled = torch.compile(ours, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager")
    mine = [compiled(tokens[:, i : i + 1].clone(), use_cache=True, **cache).logits for i in range(4, 7)]
    assert_close(torch.cat(mine, dim=1), theirs(tokens).logits[:, 4:])


@torch.no_grad()
@pytest.mark.parametrize("kernelize_first", [False, True])
def test_weights_that_accelerate_offloads_are_fetched(kernelize_first, device):
    accelerate = pytest.importorskip("accelerate")
    theirs, tokens = tiny_model("mamba2", device), prompts(device)
    ours = kernelize(copy.deepcopy(theirs)) if kernelize_first else copy.deepcopy(theirs)
    ours = accelerate.cpu_offload(ours, torch.device(device))
    mine, exact = (ours if kernelize_first else kernelize(ours))(tokens).logits, theirs(tokens).logits
    assert_close(mine, exact)
    assert not torch.equal(mine, exact), "the kernels did not run"


@torch.no_grad()
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_runs_on_its_own_weights(duplicate, device):
    theirs, ours = pair("mamba2", device)
    tokens, twin = prompts(device), duplicate(ours)
    mixers(ours)[0].D.add_(1)
    assert_close(twin(tokens).logits, theirs(tokens).logits)
    assert twin.state_dict().keys() == theirs.state_dict().keys()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: torch.nn.Linear(1, 1), "Linear has no Mamba-2 layer"),
        (lambda: transformers.MambaModel(transformers.MambaConfig(hidden_size=8, num_hidden_layers=1)), "no Mamba-2"),
        (lambda: "a name", "expected a torch.nn.Module, got str"),
        (lambda: tiny_model("mamba2", hidden_act="gelu"), "activation of backbone.layers.0.mixer is 'gelu'"),
        (lambda: tiny_model("mamba2", conv_kernel=5), "is 5 wide"),
    ],
)
def test_what_the_kernels_cannot_run_is_refused(make, message):
    with pytest.raises(ArgumentError, match=message):
        kernelize(make())


@pytest.mark.gpu
def test_the_loss_follows_the_torch_paths_for_200_steps(monkeypatch):
    """In bf16 autocast, with heads of the published size. Each token repeats the one five places before it."""
    if not torch.cuda.is_available():
        pytest.skip("needs a build of torch for CUDA")
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "num_heads": 4, "head_dim": 64, "state_size": 128, "n_groups": 1, "chunk_size": 64}
    config = transformers.Mamba2Config(vocab_size=VOCABULARY, num_hidden_layers=2, use_cache=False, **sizes)
    theirs = transformers.Mamba2ForCausalLM(config).cuda().train()
    batches, curves = torch.randint(VOCABULARY, (200, 32, 5), device="cuda").repeat(1, 1, 30), []
    for model in (kernelize(copy.deepcopy(theirs)), theirs):
        optimizer, losses = torch.optim.AdamW(model.parameters(), 1e-3, fused=True), []
        for tokens in batches:
            with torch.autocast("cuda", torch.bfloat16):
                loss = model(tokens, labels=tokens).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.detach())
        curves.append(torch.stack(losses))
    ours, exact = curves
    print(f"loss {exact[0]:.4f} to {exact[-1]:.4f}, ours to {ours[-1]:.4f}; apart by {(ours - exact).abs().max():.4f}")
    assert exact[-1] < exact[0] / 2
    assert (ours - exact).abs().max() < 0.02 * exact[0]
