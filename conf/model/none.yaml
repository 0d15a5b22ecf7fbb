name: none # for texts, on which nothing is trained
