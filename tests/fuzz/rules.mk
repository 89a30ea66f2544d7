FUZZ_TARGETS ?= zmtp message noise
FUZZ_SECONDS ?= 600
FUZZ_DIR ?= target/fuzz
FUZZ = $(abspath $(FUZZ_DIR))

$(FUZZ)/tools/bin/cargo-fuzz:
	cargo install cargo-fuzz --locked --debug --root $(FUZZ)/tools

# Stable Rust has libFuzzer's coverage but no sanitizer. The parsers have no unsafe code, and overflows panic.
.PHONY: fuzz
fuzz: $(FUZZ)/tools/bin/cargo-fuzz
	$(PYTHON) tests/fuzz/seeds.py $(FUZZ)/corpus
	set -e; for target in $(FUZZ_TARGETS); do \
		CARGO_BUILD_BUILD_DIR=$(FUZZ)/build $< run --fuzz-dir tests/fuzz --target-dir $(FUZZ)/build \
			--sanitizer none --release --debug-assertions --codegen-units 16 $$target $(FUZZ)/corpus/$$target -- \
			-dict=$(FUZZ)/corpus/names.dict -max_total_time=$(FUZZ_SECONDS) -malloc_limit_mb=64 -print_final_stats=1; \
	done
