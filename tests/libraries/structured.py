import numpy as np
import pandas as pd
import pytorch_forecasting as forecasting
import torch
import torch.nn.functional as F
import torch_geometric as pyg
import torchmetrics.functional as metrics
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from .programs import Trained, images, program


def graph(nodes, edges):
    ends = torch.randint(nodes, (edges,))
    links = torch.stack([ends, (ends + torch.randint(1, nodes, (edges,))) % nodes])
    return pyg.data.Data(x=torch.randn(nodes, 5), edge_index=links, y=torch.randint(3, (nodes,)))


def on_nodes(make_network):
    def run(fit):
        whole = graph(30, 90)
        whole.train_mask = torch.arange(30) % 3 > 0
        loss = lambda network, data: F.cross_entropy(
            network(data.x, data.edge_index)[data.train_mask], data.y[data.train_mask]
        )
        data = pyg.loader.DataLoader([whole])
        return fit(Trained(make_network(5, 8, 2, 3), loss), data, data, max_epochs=4)

    return run


for _name in ("GCN", "GAT", "GraphSAGE"):
    program("PyTorch Geometric", f"{_name}, nodes")(on_nodes(getattr(pyg.nn, _name)))


@program("PyTorch Geometric", "GIN, padded graphs")
def gin(fit):
    def loss(network, data):
        pooled = pyg.nn.global_mean_pool(network(data.x, data.edge_index), data.batch)
        return F.cross_entropy(pooled, data.y[data.ptr[:-1]])

    pad = pyg.transforms.Pad(max_num_nodes=12, max_num_edges=30)
    data = pyg.loader.DataLoader([pad(graph(5 + index % 6, 10 + index)) for index in range(16)], 4)
    return fit(Trained(pyg.nn.GIN(5, 8, 2, 3), loss), data, data)


def scored(network, loss, scores, data):
    class Scored(Trained):
        def training_step(self, batch, batch_idx):
            self.log_dict(scores(self.network(batch[0]), batch[1]), on_step=False, on_epoch=True)
            return super().training_step(batch, batch_idx)

        def validation_step(self, batch, batch_idx):
            self.log_dict({f"val_{name}": each for name, each in scores(self.network(batch[0]), batch[1]).items()})

    return Scored(network, lambda network, batch: loss(network(batch[0]), batch[1])), data, data


@program("torchmetrics", "Classification", quick=True)
def classification(fit):
    def scores(logits, labels):
        each = (metrics.accuracy, metrics.f1_score, metrics.auroc, metrics.cohen_kappa)
        return {score.__name__: score(logits, labels, task="multiclass", num_classes=4) for score in each}

    network = nn.Sequential(nn.Flatten(), nn.Linear(48, 4))
    return fit(*scored(network, F.cross_entropy, scores, images(4, count=64, batch_size=16)))


@program("torchmetrics", "Regression")
def regression(fit):
    def scores(values, targets):
        each = (metrics.r2_score, metrics.pearson_corrcoef, metrics.spearman_corrcoef, metrics.explained_variance)
        return {score.__name__: score(values, targets) for score in each}

    data = DataLoader(TensorDataset(torch.randn(32, 5), torch.randn(32)), 8)
    return fit(*scored(nn.Sequential(nn.Linear(5, 1), nn.Flatten(0)), metrics.mean_squared_error, scores, data))


@program("torchmetrics", "SSIM as the loss")
def similarity(fit):
    loss = lambda images, targets: (
        1 - metrics.image.structural_similarity_index_measure(images, targets, data_range=1.0)
    )
    scores = lambda images, targets: {"psnr": metrics.image.peak_signal_noise_ratio(images, targets, 1.0)}
    data = DataLoader(TensorDataset(torch.rand(8, 1, 16, 16), torch.rand(8, 1, 16, 16)), 4)
    return fit(*scored(nn.Conv2d(1, 1, 3, padding=1), loss, scores, data))


def forecaster(kind, covariates=(), **settings):
    def run(fit):
        time = np.tile(np.arange(27), 2)
        table = pd.DataFrame({"time": time, "series": np.repeat(["a", "b"], 27), "wave": np.sin(time / 2)})
        table["value"] = table["wave"] + np.random.randn(len(table)) / 4
        series = forecasting.TimeSeriesDataSet(
            table,
            "time",
            "value",
            ["series"],
            max_encoder_length=9,
            max_prediction_length=3,
            time_varying_unknown_reals=["value"],
            time_varying_known_reals=list(covariates),
        )
        module = getattr(forecasting, kind).from_dataset(series, dropout=0.0, optimizer="sgd", **settings)
        data = series.to_dataloader(batch_size=8)
        return fit(module, data, None if kind == "DeepAR" else series.to_dataloader(False, batch_size=8))

    return run


program("pytorch-forecasting", "N-BEATS")(forecaster("NBeats", widths=[8, 16]))
program("pytorch-forecasting", "N-HiTS")(forecaster("NHiTS", ["wave"], hidden_size=8))
program("pytorch-forecasting", "DeepAR")(forecaster("DeepAR", ["wave"], hidden_size=8))
program("pytorch-forecasting", "Temporal Fusion Transformer")(
    forecaster("TemporalFusionTransformer", ["wave"], hidden_size=8)
)
