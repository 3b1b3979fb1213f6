from setuptools import find_packages, setup

# `patches/` installs under a name that says whose it is; pyproject.toml holds the rest.
setup(
    packages=[
        *find_packages(include=["vllm_prism*"], exclude=["vllm_prism.demo.train*"]),
        "vllm_prism_patches",
    ],
    package_dir={"vllm_prism": "vllm_prism", "vllm_prism_patches": "patches"},
)
