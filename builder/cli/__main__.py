from torchcrate.builder.cli import main

main()
