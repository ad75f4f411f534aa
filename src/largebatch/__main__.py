from largebatch.cli import main

main()
