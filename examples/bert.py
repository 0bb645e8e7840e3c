"""Fine-tunes a Hugging Face BERT on sentences of changing length.

Without IPUs: POPTORCH_EMULATOR=1 python examples/bert.py

By default it makes up its own BERT and reviews, and so needs no download. `--model NAME` takes a pretrained one,
such as the small `sentence-transformers/all-MiniLM-L6-v2` or `google-bert/bert-base-uncased`. The strategy spreads
it over as many IPUs as it needs.
"""

import argparse
import random

import pytorch_lightning as pl
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.utils.data import DataLoader

from lightning_ipu import PaddedLoader

VERDICTS = [["dull", "clumsy", "tiresome"], ["moving", "clever", "delightful"]]
FILLER = ["the", "film", "plot", "cast", "was", "rather", "and", "in", "the", "end", "music", "quite"]


class Classifier(pl.LightningModule):
    def __init__(self, bert, lr):
        super().__init__()
        self.bert, self.lr = bert.train(), lr

    def training_step(self, batch, batch_idx):
        loss = self.bert(**batch).loss
        self.log("loss", loss, on_step=False, on_epoch=True, batch_size=len(batch["labels"]))
        return loss

    def on_train_epoch_end(self):
        self.print(f"Mean loss of epoch {self.current_epoch}: {self.trainer.callback_metrics['loss']:.3f}")

    def validation_step(self, batch, batch_idx):
        is_right = self.bert(**batch).logits.argmax(1) == batch["labels"]
        self.log("accuracy", is_right.float().mean(), batch_size=len(is_right), prog_bar=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=self.lr)


def review():
    label, words = random.randrange(2), random.choices(FILLER, k=int(random.lognormvariate(2, 0.6)) % 60)
    words.insert(random.randint(0, len(words)), random.choice(VERDICTS[label]))
    return " ".join(words), label


def made_up_bert():
    words = dict.fromkeys(["[PAD]", "[UNK]", *FILLER, *VERDICTS[0], *VERDICTS[1]])
    splitter = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "[UNK]"))
    splitter.pre_tokenizer = pre_tokenizers.Whitespace()
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
    bert = transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=len(words), **sizes))
    return bert, transformers.PreTrainedTokenizerFast(tokenizer_object=splitter, pad_token="[PAD]")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", help="the name or folder of a pretrained model")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--reviews", type=int, default=1024, help="how many to train on")
    arguments = parser.parse_args()

    pl.seed_everything(0)
    if arguments.model:
        bert = transformers.AutoModelForSequenceClassification.from_pretrained(arguments.model, num_labels=2)
        tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    else:
        bert, tokenizer = made_up_bert()

    def loader(count, **settings):
        rows = [{**tokenizer(text), "labels": label} for text, label in (review() for _ in range(count))]
        batches = DataLoader(rows, 8, collate_fn=transformers.DataCollatorWithPadding(tokenizer), **settings)
        return PaddedLoader(batches, lengths=[32, 64])  # each shape is a compile

    trainer = pl.Trainer(
        accelerator="ipu",
        devices=2,
        precision="16-mixed",
        max_epochs=arguments.epochs,
        enable_checkpointing=False,
        logger=False,
    )
    trainer.fit(
        Classifier(bert, lr=3e-5 if arguments.model else 1e-3), loader(arguments.reviews, shuffle=True), loader(128)
    )
    print(f"Training compiles: {sum(each.stage == 'train' for each in trainer.strategy.compilations)}")
    print(f"Held-out accuracy: {trainer.callback_metrics['accuracy']:.1%}")


if __name__ == "__main__":
    main()
