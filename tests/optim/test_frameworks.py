"""Three steps under Lightning and Hugging Face's Trainer equal the hand-written loop."""

import lightning
import pytest
import torch
import transformers
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from dinokit import optim

from . import zoo
from .zoo import assert_close, loss_of, trained, weights

pytestmark = pytest.mark.filterwarnings("ignore")
every = pytest.mark.parametrize("build", zoo.ALL.values(), ids=list(zoo.ALL))


def samples(dtype=torch.float64):
    return [torch.cat(tensors) for tensors in zip(*zoo.batches(3, dtype), strict=True)]


def clipping_step(model, optimizer, batch):
    optimizer.zero_grad()
    optimizer.backward(loss_of(model, batch))
    nn.utils.clip_grad_norm_(model.parameters(), 0.3)
    optimizer.step()


class Unchanged(lightning.LightningModule):
    def __init__(self, build, dtype=torch.float64):
        super().__init__()
        self.network, self.build = zoo.network(dtype), build

    def training_step(self, batch):
        return loss_of(self.network, batch)

    def configure_optimizers(self):
        return self.build(self.parameters())


class WithBackward(Unchanged):
    def backward(self, loss):
        self.optimizers().backward(loss)


def fit(module, parts=1, resume=None, **options):
    quiet = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    options = dict.fromkeys(quiet, False) | {"max_epochs": 1, "accelerator": "cpu"} | options
    trainer = lightning.Trainer(accumulate_grad_batches=parts, **options)
    data = TensorDataset(*samples(weights(module).dtype))
    trainer.fit(module, DataLoader(data, batch_size=8 // parts), ckpt_path=resume)
    return weights(module)


@every
def test_lightning_with_accumulation_and_clipping(build):
    found = fit(WithBackward(build), parts=2, gradient_clip_val=0.3)
    assert_close(found, trained(build, clipping_step, steps=3))


@pytest.mark.parametrize("name", zoo.LOSS_ONLY)
def test_lightning_needs_no_change_for_a_loss_only_optimizer(name):
    assert_close(fit(Unchanged(zoo.ALL[name])), trained(zoo.ALL[name], steps=3))


@pytest.mark.parametrize(("name", "parts"), [("NGNMD", 2), ("DAN", 1)])
def test_lightning_is_told_which_method_to_add(name, parts):
    with pytest.raises(RuntimeError, match=r"self\.optimizers\(\)\.backward\(loss\)"):
        fit(Unchanged(zoo.ALL[name]), parts)


@pytest.mark.parametrize("name", ["NGNMD", "NGNDAN"])
def test_lightnings_grad_scaler_does_not_change_the_steps(name):
    def scaled(scale):
        plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", scale))
        return fit(WithBackward(zoo.ALL[name], torch.float32), 2, plugins=plugin)

    expected = trained(zoo.ALL[name], steps=3, dtype=torch.float32)
    for scale in (16.0, 4096.0):
        assert_close(scaled(scale), expected, 2e-3)


def test_lightnings_mixed_precision_is_told_which_method_to_add():
    plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 16.0))
    with pytest.raises(RuntimeError, match=r"self\.optimizers\(\)\.backward\(loss\)"):
        fit(Unchanged(zoo.ALL["NGNMD"], torch.float32), plugins=plugin)


def test_lightning_runs_the_line_search():
    expected = trained(optim.AveragedNewton, zoo.closure_step, steps=3)
    assert_close(fit(WithBackward(optim.AveragedNewton)), expected)


@pytest.mark.parametrize("name", ["MomoAdam", "DAN-periodic"])
def test_lightning_resumes(name, tmp_path):
    first, file = WithBackward(zoo.ALL[name]), tmp_path / "epoch.ckpt"
    fit(first)
    first.trainer.save_checkpoint(file)
    resumed = fit(WithBackward(zoo.ALL[name]), resume=file, max_epochs=2)
    zoo.assert_same(resumed, fit(WithBackward(zoo.ALL[name]), max_epochs=2))


class Regression(nn.Module):
    def __init__(self):
        super().__init__()
        self.network = zoo.network()

    def forward(self, inputs, labels):
        return {"loss": loss_of(self.network, (inputs, labels))}


class Trainer(optim.TrainerMixin, transformers.Trainer):
    pass


def trainer_of(model, build, data, folder, kind=Trainer, **options):
    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        max_steps=3,
        lr_scheduler_type="constant",
        train_sampling_strategy="sequential",
        max_grad_norm=0.3,
        use_cpu=True,
        disable_tqdm=True,
        report_to="none",
        **{"save_strategy": "no"} | options,
    )
    return kind(model, arguments, train_dataset=data, optimizers=(build(model.parameters()), None))


def regression_trainer(build, folder, **options):
    data = [{"inputs": x, "labels": y} for x, y in zip(*samples(), strict=True)]
    return trainer_of(Regression(), build, data, folder, **options)


@every
def test_hugging_face_with_accumulation_and_clipping(build, tmp_path):
    trainer = regression_trainer(build, tmp_path)
    trainer.train()
    assert_close(weights(trainer.model), trained(build, clipping_step, steps=3))


def test_hugging_faces_own_trainer_is_told_of_the_mixin(tmp_path):
    with pytest.raises(RuntimeError, match="TrainerMixin"):
        regression_trainer(optim.NGNMD, tmp_path, kind=transformers.Trainer).train()


def test_the_mixin_leaves_other_optimizers_alone(tmp_path):
    found = []
    for kind in (Trainer, transformers.Trainer):
        trainer = regression_trainer(torch.optim.AdamW, tmp_path, kind=kind)
        trainer.train()
        found.append(weights(trainer.model))
    zoo.assert_same(*found)


@pytest.mark.parametrize("name", ["MomoAdam", "DAN-periodic"])
def test_hugging_face_resumes(name, tmp_path):
    whole = regression_trainer(zoo.ALL[name], tmp_path, save_strategy="steps", save_steps=2)
    whole.train()
    resumed = regression_trainer(zoo.ALL[name], tmp_path)
    resumed.train(str(tmp_path / "checkpoint-2"))
    zoo.assert_same(weights(resumed.model), weights(whole.model))


@pytest.mark.parametrize("name", ["NGNMD", "NGNDAN"])
def test_hugging_face_trains_a_language_model_as_the_plain_loop_does(name, tmp_path):
    def language_model():
        torch.manual_seed(0)
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
        config = transformers.LlamaConfig(vocab_size=11, num_hidden_layers=1, **sizes)
        return transformers.LlamaForCausalLM(config).double()

    model, tokens = language_model(), torch.randint(11, (24, 6))
    optimizer = zoo.ALL[name](model.parameters())
    for batch in tokens.split(8):
        optimizer.zero_grad()
        optimizer.backward(lambda batch=batch: model(batch, labels=batch).loss)
        nn.utils.clip_grad_norm_(model.parameters(), 0.3)
        optimizer.step()
    data = [{"input_ids": row, "labels": row} for row in tokens]
    trainer = trainer_of(language_model(), zoo.ALL[name], data, tmp_path)
    trainer.train()
    # The model takes its loss in float32.
    assert_close(weights(trainer.model), weights(model), 1e-4)


def test_the_trainers_schedule_is_left_out_for_an_optimizer_that_has_its_own(tmp_path):
    trainer = regression_trainer(zoo.ALL["AutoNGN"], tmp_path)
    trainer.args.lr_scheduler_type = "linear"
    trainer.train()
    assert_close(weights(trainer.model), trained(zoo.ALL["AutoNGN"], clipping_step, steps=3))
