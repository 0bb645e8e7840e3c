# Each target makes the environment that it needs. ARGS goes to pytest.
CURRENT := tools/with_stack.sh current
HARDWARE := tools/with_stack.sh hardware
PYTEST := env OMP_NUM_THREADS=1 python -m pytest --numprocesses auto --maxprocesses 8 --dist worksteal
OPERATORS := env OMP_NUM_THREADS=1 python -m pytest -s --all-operators tests/tests_pytorch/_ipu/test_operator_database.py
DRAWN := --modules 1000 tests/tests_pytorch/_ipu/test_drawn_modules.py

.PHONY: demo lint types test test-hardware-stack test-libraries test-operators test-drawn test-newest test-packaging test-ipu coverage benchmarks

demo:
	$(CURRENT) env POPTORCH_EMULATOR=1 OMP_NUM_THREADS=1 python examples/digits.py

lint:
	$(CURRENT) ruff check .
	$(CURRENT) ruff format --check .

types:
	$(CURRENT) mypy

test:
	$(CURRENT) --mpi $(PYTEST) $(ARGS)

test-hardware-stack:
	$(HARDWARE) --mpi $(PYTEST) $(ARGS)

test-libraries: test-libraries-hardware test-libraries-current

test-libraries-%:
	tools/with_stack.sh $* --libraries $(PYTEST) tests/libraries $(ARGS)

test-operators:
	$(HARDWARE) $(OPERATORS)
	$(CURRENT) $(OPERATORS)

test-drawn:
	$(HARDWARE) $(PYTEST) $(DRAWN) $(ARGS)
	$(CURRENT) $(PYTEST) $(DRAWN) $(ARGS)

test-newest:
	tools/with_stack.sh newest --mpi $(PYTEST) $(ARGS)

test-packaging:
	$(CURRENT) $(PYTEST) tests/tests_lightning_ipu/test_packaging.py $(ARGS)

# In the active environment, which must have the Poplar SDK's PopTorch.
test-ipu:
	python -m pip install -r requirements/hardware.txt -e .
	python -m pytest --require-ipu $(ARGS)

coverage:
	$(CURRENT) --mpi $(PYTEST) --cov --cov-report= $(ARGS)
	$(CURRENT) coverage report --include 'src/pytorch_lightning/*' --fail-under 95
	$(CURRENT) coverage report --omit 'src/pytorch_lightning/*' --fail-under 90

benchmarks:
	$(HARDWARE) python -m benchmarks $(ARGS)
	$(CURRENT) python -m benchmarks $(ARGS)
