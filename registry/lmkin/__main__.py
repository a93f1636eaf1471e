from lmkin.cli import main

main()
