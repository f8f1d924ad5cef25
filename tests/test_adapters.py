"""Small random models from transformers, with adapters from peft, against loops that use those libraries alone."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from pytest import approx

import vmfl
from vmfl.engine.pretrained import FrozenBase, base_tensors
from vmfl.simulation.cache import digest
from vmfl.utils.errors import VmflError

transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")

RANDOM = np.random.default_rng(0)
OWNERS = np.repeat([0, 1, 2], [6, 3, 5])
# The last client's texts all have the full length, so transformers would drop its mask and no other.
TEXTS = [RANDOM.integers(2, 40, length).tolist() for length in [*RANDOM.integers(2, 9, 9), *[8] * 5]]
LABELS = RANDOM.integers(3, size=14)
LR, ROUNDS = 0.3, 2


def encoder(dropout=0.0, dtype=torch.float32, width=16, vocabulary=40):
    sizes = {"vocab_size": vocabulary, "dim": width, "hidden_dim": 32, "n_layers": 1, "n_heads": 2, "num_labels": 3}
    rates = dict.fromkeys(["dropout", "attention_dropout", "seq_classif_dropout"], dropout)
    config = transformers.DistilBertConfig(**sizes, **rates, max_position_embeddings=8, initializer_range=0.2)
    with torch.random.fork_rng():
        torch.manual_seed(1)
        return transformers.DistilBertForSequenceClassification(config).to(dtype)


def classifier(dropout=0.0, **options):
    lora = peft.LoraConfig(task_type="SEQ_CLS", r=2, target_modules=["q_lin", "v_lin"], lora_dropout=dropout)
    return peft.get_peft_model(encoder(dropout, **options), lora)


def language_model():
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    base = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=40, initializer_range=0.2, **sizes))
    return peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", r=2))


def batch_of(rows):
    """Padded only as far as these rows need."""
    tokens = torch.nn.utils.rnn.pad_sequence([torch.tensor(TEXTS[row]) for row in rows], batch_first=True)
    return {"input_ids": tokens, "attention_mask": (tokens > 0).long()}


def by_hand(model, loss):
    """FedAvg in which each client takes two steps on all its samples."""
    model = copy.deepcopy(model).train()
    trained = {name: one for name, one in model.named_parameters() if one.requires_grad}
    for _ in range(ROUNDS):
        start, mean = copy.deepcopy(model.state_dict()), dict.fromkeys(trained, 0)
        for client in range(3):
            model.load_state_dict(start)
            rows, optimizer = np.flatnonzero(client == OWNERS), torch.optim.SGD(trained.values(), LR)
            for _ in range(2):
                optimizer.zero_grad()
                loss(model, rows).backward()
                optimizer.step()
            mean = {name: mean[name] + one.detach() * len(rows) / len(OWNERS) for name, one in trained.items()}
        model.load_state_dict(mean, strict=False)
    return model.eval(), mean


def classifying_loss(model, rows):
    return model(**batch_of(rows), labels=torch.tensor(LABELS[rows])).loss


def config_for(model, x=None, y=LABELS, **task):
    x = x or batch_of(range(14))
    data = {"x_train": x, "y_train": y, "client_train": OWNERS, "x_test": x, "y_test": y, "client_test": OWNERS}
    tasks = {"t": {"data": data, "model": model, "partition": "natural", **task}}
    local = {"lr": LR, "batch_size": 6, "epochs": 2}
    return {"rounds": ROUNDS, "participation": 1, "device": "cpu", "local": local, "tasks": tasks}


def assert_stacked(result):
    for task, audit in result.summary["audit"].items():
        assert (audit["obstacle"], audit["fallbacks"]) == (None, [])
        assert result.summary["plan"]["tasks"][task]["width"] > 1


def test_distilbert_with_lora_matches_a_plain_loop_and_loads_back_into_peft(train):
    model = classifier()
    result = train(config=config_for(model))
    expected, adapter = by_hand(model, classifying_loss)
    assert_stacked(result)
    torch.testing.assert_close(result.state_dict("t"), adapter, atol=1e-5, rtol=0)

    logits = expected(**batch_of(range(14))).logits
    assert result.final["t/loss"] == approx(F.cross_entropy(logits, torch.tensor(LABELS)).item(), rel=1e-4)
    loaded = peft.PeftModel.from_pretrained(encoder(), result.folder / "models" / "t").eval()
    torch.testing.assert_close(loaded(**batch_of(range(14))).logits, logits, atol=1e-4, rtol=0)

    size = sum(tensor.nbytes for tensor in adapter.values())
    state = torch.load(result.folder / "checkpoint.pt", weights_only=True)["state"]
    assert state["params"][0].nbytes == size and not len(state["buffers"][0])
    assert result.final["bytes_up"] == result.final["bytes_down"] == ROUNDS * 3 * size

    onwards = train({"local.lr": 1e-12}, config_for(model, init=str(result.folder / "models" / "t.pt")))
    torch.testing.assert_close(onwards.state_dict("t"), result.state_dict("t"))


def test_a_causal_language_model_learns_the_next_token_of_unpadded_texts(train):
    def loss(model, rows):
        alone = [torch.tensor([TEXTS[row]]) for row in rows]
        return torch.stack([model(input_ids=text, labels=text).loss for text in alone]).mean()

    model = language_model()
    result = train(config=config_for(model, {"input_ids": TEXTS}, TEXTS))
    expected, adapter = by_hand(model, loss)
    assert_stacked(result)
    torch.testing.assert_close(result.state_dict("t"), adapter, atol=1e-5, rtol=0)
    batch = batch_of(range(14))
    per_token = expected(**batch, labels=batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)).loss
    last = result.metrics.iloc[-1]
    assert (last["t/loss"], last["t/perplexity"]) == approx((per_token.item(), per_token.exp().item()), rel=1e-4)


@pytest.mark.accelerations
@pytest.mark.parametrize("intel", [False, True])
def test_a_large_base_matches_a_plain_loop(train, intel, monkeypatch):
    monkeypatch.setattr("vmfl.engine.fast.cpu.onednn._MKL_ON_INTEL", intel)
    model = classifier(width=64, vocabulary=70_000)
    result = train(config=config_for(model, {"input_ids": TEXTS}))
    assert_stacked(result)
    assert "frozen_base" in result.summary["audit"]["t"]["accelerations"]
    torch.testing.assert_close(result.state_dict("t"), by_hand(model, classifying_loss)[1], atol=1e-4, rtol=0)


@pytest.mark.parametrize("algorithm", ["fedsam", "fedper"])
def test_dropout_and_client_algorithms_pass_the_audit_stacked(algorithm, train):
    result = train({"algorithm": algorithm, "local.batch_size": 4, "engine.fast": False}, config_for(classifier(0.1)))
    assert_stacked(result)
    assert result.summary["audit"]["t"]["largest_error"] < 1e-3


def test_a_bf16_base_exists_once_for_all_copies_and_runs(tmp_path, monkeypatch):
    copies, copy_around = [], FrozenBase.copy_around
    monkeypatch.setattr(FrozenBase, "copy_around", lambda *given: copies.append(copy_around(*given)) or copies[-1])
    config = config_for(lambda: classifier(0.1, dtype=torch.bfloat16)) | {"engine": {"fast": False}}
    sweep = vmfl.sweep(config, seeds=2, out=tmp_path / "sweep", quiet=True)
    words = [one.get_input_embeddings().weight for one in copies]
    assert len(words) > 4 and {(one.data_ptr(), one.dtype) for one in words} == {(words[0].data_ptr(), torch.bfloat16)}
    assert torch.equal(words[0], encoder(dtype=torch.bfloat16).get_input_embeddings().weight)
    for run in sweep.runs:
        assert_stacked(run)


def test_refused(train):
    with pytest.raises(VmflError, match="the labels repeat the inputs"):
        train(config=config_for(language_model(), TEXTS, TEXTS))
    model = classifier()
    head = model.classifier.weight
    with pytest.raises(VmflError, match="the loss reads the model that was given"):
        train(config=config_for(model, loss=lambda outputs, y: F.cross_entropy(outputs.logits, y) + head.norm()))


def test_init_cannot_overwrite_the_base(train):
    model = classifier()
    state = copy.deepcopy(model.state_dict())
    state[next(iter(base_tensors(model)))] += 1
    with pytest.raises(VmflError, match="another frozen base"):
        train(config=config_for(model, init=state))


def test_a_checkpoint_from_before_frozen_bases_resumes(train):
    """It had the base's position ids among its buffers, and a hash of the frozen parameters in float64."""
    model = classifier()
    folder = train({"rounds": 1}, config_for(model)).folder
    saved = torch.load(folder / "checkpoint.pt")
    saved["state"]["buffers"] = [torch.cat([buffer.flatten().double() for buffer in model.buffers()])]
    frozen = [one.detach().double().numpy() for one in model.parameters() if not one.requires_grad]
    saved["hashes"]["t/init"] = digest(*frozen)
    torch.save(saved, folder / "checkpoint.pt")
    given = {f"tasks.t.{key}": value for key, value in config_for(model)["tasks"]["t"].items() if key != "partition"}
    resumed = vmfl.resume(folder, given | {"rounds": ROUNDS}, quiet=True)
    torch.testing.assert_close(resumed.state_dict("t"), train(config=config_for(model)).state_dict("t"))
