from .batch_classifier import BatchClassifier as BatchClassifier
from .worker import share_model as share_model
