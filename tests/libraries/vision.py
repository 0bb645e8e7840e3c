import copy

import monai
import pytorch_lightning as pl
import segmentation_models_pytorch as smp
import timm
import timm.data
import timm.loss
import timm.optim
import timm.utils
import torch
import torch.nn.functional as F
import torchvision
from lightly import loss as lightly_losses
from lightly.models import modules as heads
from lightly.models.utils import deactivate_requires_grad, update_momentum
from pytorch_metric_learning.losses import SupConLoss, TripletMarginLoss
from pytorch_metric_learning.miners import TripletMarginMiner
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from .programs import Trained, images, program


def classification(network, batch):
    return F.cross_entropy(network(batch[0]), batch[1])


def small_vit():
    return timm.models.VisionTransformer(img_size=16, patch_size=4, num_classes=4, embed_dim=16, depth=1, num_heads=2)


def small_resnet():
    return timm.create_model("resnet10t", num_classes=4)


def with_mixup(make_network, **settings):
    def run(fit):
        mixup, criterion = timm.data.Mixup(num_classes=4, **settings), timm.loss.SoftTargetCrossEntropy()

        def loss(network, batch):
            inputs, targets = mixup(*batch)
            return criterion(network(inputs), targets)

        return fit(Trained(make_network(), loss), images())

    return run


program("timm", "ViT with Mixup and CutMix", quick=True)(with_mixup(small_vit, mixup_alpha=0.8, cutmix_alpha=1.0))
program("timm", "ConvNeXt with Mixup")(
    with_mixup(lambda: timm.models.ConvNeXt(num_classes=4, depths=(1, 1, 1, 1), dims=(8, 8, 16, 16), patch_size=1))
)


@program("timm", "ResNet with an EMA")
def ema(fit):
    class Averaged(Trained):
        def on_train_batch_end(self, *args):
            self.ema.update(self.network)

        def validation_step(self, batch, batch_idx):
            self.log("val_loss", classification(self.ema.module, batch))

    module = Averaged(small_resnet(), classification)
    module.ema = timm.utils.ModelEmaV2(module.network, 0.5)
    return fit(module, images(64, batch_size=8), images(64), max_epochs=1)


@program("timm", "Swin")
def swin(fit):
    sizes = {"embed_dim": 8, "depths": (2, 1), "num_heads": (1, 2), "window_size": 2, "patch_size": 2}
    network = timm.models.SwinTransformer(img_size=16, num_classes=4, drop_path_rate=0.0, **sizes)
    return fit(Trained(network, classification), images(), images())


@program("timm", "ViT with Lamb")
def lamb(fit):
    return fit(Trained(small_vit(), classification, lambda weights: timm.optim.Lamb(weights, 1e-2, eps=1e-4)), images())


@program("timm", "ViT with LARS")
def lars(fit):
    optimizer = lambda weights: timm.optim.Lars(weights, 0.5, momentum=0.9, weight_decay=1e-3, trust_coeff=0.01)
    return fit(Trained(small_vit(), classification, optimizer), images())


@program("torchvision", "ResNet-18 with momentum and clipping")
def imagenet(fit):
    network = torchvision.models.resnet18(num_classes=4, zero_init_residual=True)
    module = Trained(network, classification, lambda weights: torch.optim.SGD(weights, 0.01, 0.9, weight_decay=1e-4))
    return fit(module, images(64, batch_size=8), gradient_clip_val=1.0, max_epochs=1)


def masks():
    return DataLoader(TensorDataset(torch.randn(8, 3, 32, 32), torch.randint(3, (8, 32, 32))), 4)


def segmenting(make_network, criterion):
    def run(fit):
        network = make_network(encoder_name="resnet18", encoder_weights=None, classes=3)
        network.encoder.requires_grad_(False)
        return fit(Trained(network, lambda network, batch: criterion(network(batch[0]), batch[1])), masks(), masks())

    return run


for _name, _network, _criterion in [
    (
        "U-Net with Dice loss",
        lambda **kw: smp.Unet(encoder_depth=3, decoder_channels=(16, 8, 8), **kw),
        smp.losses.DiceLoss,
    ),
    ("FPN with focal loss", lambda **kw: smp.FPN(decoder_dropout=0.0, **kw), smp.losses.FocalLoss),
    ("LinkNet with Jaccard loss", lambda **kw: smp.Linknet(encoder_depth=3, **kw), smp.losses.JaccardLoss),
]:
    program("segmentation_models_pytorch", _name)(segmenting(_network, _criterion("multiclass")))


@program("MONAI", "U-Net with Dice loss, on MetaTensors")
def monai_unet(fit):
    rows = [{"image": torch.randn(1, 16, 16), "label": torch.randint(3, (1, 16, 16))} for _ in range(8)]
    scaled = monai.data.Dataset(rows, monai.transforms.ScaleIntensityd("image"))
    prepared = monai.data.Dataset(scaled, monai.transforms.EnsureTyped(["image", "label"]))
    network = monai.networks.nets.UNet(2, 1, 3, channels=(4, 8), strides=(2,), num_res_units=1)
    criterion = monai.losses.DiceCELoss(to_onehot_y=True, softmax=True)

    def loss(network, batch):
        scores = network(batch["image"])
        assert isinstance(scores, monai.data.MetaTensor)
        return criterion(scores, batch["label"])

    return fit(Trained(network, loss), *(monai.data.DataLoader(prepared, batch_size=4) for _ in range(2)))


@program("pytorch-metric-learning", "SupCon")
def supcon(fit):
    criterion, network = SupConLoss(), encoder(nn.Linear(32, 8))
    return fit(Trained(network, lambda network, batch: criterion(network(batch[0]), batch[1])), images(8, 2, 32, 8))


@program("torchvision", "Images of its own tensor class")
def own_tensors(fit):
    try:
        from torchvision.tv_tensors import Image
    except ImportError:
        from torchvision.datapoints import Image

    batches = [(Image(inputs), labels) for inputs, labels in images(8)]
    return fit(Trained(encoder(nn.Linear(32, 4)), classification), DataLoader(batches, None), DataLoader(batches, None))


def views():
    return DataLoader(TensorDataset(torch.randn(32, 3, 8, 8), torch.randn(32, 3, 8, 8)), 8)


def encoder(head):
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.GELU(), nn.AdaptiveAvgPool2d(2), nn.Flatten(), head)


def siamese(make_head, make_criterion):
    def run(fit):
        network = nn.ModuleList([encoder(make_head()), make_criterion()])
        optimizer = lambda weights: torch.optim.SGD(weights, 1e-3)
        return fit(Trained(network, lambda parts, batch: parts[1](*map(parts[0], batch)), optimizer), views())

    return run


program("lightly", "SimCLR")(siamese(lambda: heads.SimCLRProjectionHead(32, 64, 16), lightly_losses.NTXentLoss))
program("lightly", "Barlow Twins")(
    siamese(lambda: heads.BarlowTwinsProjectionHead(32, 16, 8), lightly_losses.BarlowTwinsLoss)
)
program("lightly", "VICReg")(siamese(lambda: heads.heads.VICRegProjectionHead(32, 16, 8), lightly_losses.VICRegLoss))


class WithTeacher(pl.LightningModule):
    def __init__(self, head, criterion):
        super().__init__()
        self.student, self.criterion = encoder(head), criterion
        self.teacher = copy.deepcopy(self.student)
        deactivate_requires_grad(self.teacher)

    def training_step(self, batch, batch_idx):
        update_momentum(self.student, self.teacher, 0.9 + 0.01 * self.global_step)
        return self.loss(*batch)

    def loss(self, first, second):
        return self.criterion(self.student(first), self.teacher(second).detach())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01, momentum=0.9)


@program("lightly", "BYOL")
def byol(fit):
    return fit(WithTeacher(heads.BYOLProjectionHead(32, 16, 8), lightly_losses.NegativeCosineSimilarity()), views())


@program("lightly", "MoCo")
def moco(fit):
    criterion = lightly_losses.NTXentLoss(memory_bank_size=(24, 8))
    return fit(WithTeacher(heads.MoCoProjectionHead(32, 16, 8), criterion), views())


@program("lightly", "DINO")
def dino(fit):
    class Dino(WithTeacher):
        def loss(self, *views):
            return self.criterion(
                list(map(self.teacher, views)), list(map(self.student, views)), epoch=self.current_epoch
            )

        def on_after_backward(self):
            self.student[-1].cancel_last_layer_gradients(current_epoch=self.current_epoch)

    make_head = lambda: heads.DINOProjectionHead(32, 16, 8, 24, freeze_last_layer=1)
    module = Dino(nn.Identity(), lightly_losses.DINOLoss(24, warmup_teacher_temp_epochs=2))
    module.student[-1], module.teacher[-1] = make_head(), make_head()
    deactivate_requires_grad(module.teacher)
    return fit(module, views())


@program("pytorch-metric-learning", "Mined triplets")
def mined_triplets(fit):
    miner, criterion = TripletMarginMiner(0.2, "semihard"), TripletMarginLoss(0.2)

    def loss(network, batch):
        embeddings = network(batch[0])
        return criterion(embeddings, batch[1], miner(embeddings, batch[1]))

    network = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Tanh(), nn.Flatten(), nn.Linear(16, 8))
    return fit(Trained(network, loss), images(4, count=192, batch_size=16), images(4, count=192, batch_size=16))


@program("torchvision", "RetinaNet")
def detector(fit):
    detection = torchvision.models.detection
    backbone = nn.Sequential(nn.Conv2d(3, 8, 4, stride=4), nn.Tanh())
    backbone.out_channels = 8
    anchors = detection.anchor_utils.AnchorGenerator(((8, 16),), ((1.0,),))
    network = detection.RetinaNet(backbone, 3, min_size=32, max_size=32, anchor_generator=anchors)

    def scene(objects):
        corners = torch.rand(objects, 2) * 16
        boxes = torch.cat([corners, corners + 6 + torch.rand(objects, 2) * 10], 1)
        return torch.rand(3, 32, 32), {"boxes": boxes, "labels": torch.randint(3, (objects,))}

    scenes = [scene(int(torch.randint(1, 6, ()))) for _ in range(24)]
    data = DataLoader(scenes, 2, collate_fn=lambda rows: tuple(map(list, zip(*rows))))
    return fit(Trained(network, lambda network, batch: sum(network(*batch).values())), data)
